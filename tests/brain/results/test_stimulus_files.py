import gzip

import numpy as np
import pandas as pd
import pytest

from bitforbit import Error, brain
from bitforbit.brain.experiments.stimulus_files import Reader

A, B = 720575940600000001, 720575940600000008


@pytest.fixture
def reader(cns):
    return Reader(cns, brain.Parameters())


@pytest.fixture
def file(tmp_path):
    def file(text):
        (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "table.csv"

    return file


@pytest.mark.parametrize(
    "text",
    [
        f"id,hz\n{A},12.5\n{B},1.125\n",
        f"\ufeffMy rates\r\n\r\nRoot ID;Rate (Hz)\r\n{B};1,125\r\n\r\n{A};12,5\r\n",
        f"hz\tbodyId\ttype\n1.25e1\t{A}\tT0\n1.125\t{B}\tT1\n",
        gzip.compress(f'"id","hz"\n"{A}"," 12.50"\n"{B}","1.125"\n'.encode(), mtime=0),
        pd.DataFrame({"id": [A, B], "hz": np.float32([12.5, 1.125])}).to_parquet(),
    ],
    ids=["plain", "spreadsheet", "tabs", "gzip", "parquet"],
)
def test_rates_are_read_as_people_save_them(reader, file, text):
    (stimulus,) = reader.rates(file(text))
    assert (stimulus.ids.tolist(), stimulus.hz.tolist()) == ([A, B], [12.5, 1.125])
    assert (stimulus.start_ms, stimulus.stop_ms) == (0, None)


def test_rows_with_the_same_times_make_one_stimulus(reader, file):
    stimuli = reader.rates(file(f"id,hz,start_ms,stop_ms\n{A},1,0.3,5\n{A},2,5,\n{B},3,0.3,5\n{B},4,,0.3\n"))
    fields = [(s.ids.tolist(), s.hz.tolist(), s.start_ms, s.stop_ms) for s in stimuli]
    assert fields == [([B], [4], 0, 0.3), ([A, B], [1, 3], 0.3, 5), ([A], [2], 5, None)]


@pytest.mark.parametrize(
    "text",
    [
        f"id,step\n{B},3\n{A},70\n",
        f"id;Time (ms)\n{B};0,3\n{A};7\n",
        f"trial,step,id,time_ms\n2,3,{B},0.3\n2,70,{A},7.0\n",
        pd.DataFrame({"id": [B, A], "time_ms": np.float32([0.3, 7])}).to_parquet(),
    ],
    ids=["steps", "times", "spikes", "float32"],
)
def test_events_come_as_steps_or_times(reader, file, text):
    events = reader.events(file(text))
    assert (events.ids.tolist(), events.steps.tolist()) == ([B, A], [3, 70])


def test_a_course_holds_each_rate_until_the_next(reader, file):
    stimulus = reader.course(file("time_ms,hz\n10,5\n12.5,0\n15,80\n"), np.array([A]))
    assert (stimulus.start_ms, stimulus.bin_ms, stimulus.hz.tolist()) == (10, 2.5, [5, 0, 80])


@pytest.mark.parametrize(
    "text",
    [
        f"{B}\r\n\r\n{A}",
        f"\ufeff{A}\n{B}\n{A}\n",
        f"type,root_id\nx,{A}\ny,{B}\n",
        f"# sugar ids, left\n{A}  # the first\n#id\n{B}\n",
        f"\"{A}\"\n'{B}'\n",
        f"{A}, {B},",
        f"[{A},\n {B}, {A}]",
        f"ids\n{A}\n{B}\n",
        f'"root_ids"\n{A},{B}\n',
        f"List of ids\n\nid\n{A}\n{B}\n",
        f"id,pt_root_id\n1,{A}\n2,{B}\n",
        gzip.compress(f"{A}\n{B}\n".encode(), mtime=0),
        f"{A}\r\n{B}\r\n".encode("utf-16"),
    ],
)
def test_cells_come_with_or_without_a_header(reader, file, text):
    assert reader.cells(file(text)).tolist() == [A, B]


@pytest.mark.parametrize("text", ["AVAL\nDA1\n", "DA1, AVAL", "neuron,hz\nDA1,5\nAVAL,5\n"])
def test_cells_come_by_name(file, text):
    worm = brain.Connectome.from_frames({"name": ["DA1", "ASHL", "AVAL"]})
    assert Reader(worm, brain.Parameters()).cells(file(text)).tolist() == [2, 3]


def test_unused_columns_are_noted(reader, file):
    reader.rates(file(f"id,hz,gain\n{A},1,2\n"))
    assert reader.notes[0] == "table.csv: these columns were not used: gain."


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("rates", f"id,hz\n{A},1\n{B},-1\n", "row 3: hz is '-1'"),
        ("rates", f"id,hz\n{A},nan\n", "row 2: hz is 'nan'"),
        ("rates", f"id,hz\n{A},\n", "row 2: hz is blank"),
        ("rates", f"id;hz\n{A};1.000\n{B};500\n", "row 2.*thousands"),
        ("rates", f'id,hz\n{A},"1,000"\n{B},2.5\n', "row 2.*thousands"),
        ("rates", f"id,hz\n{A},1\n{B},1\n{A},2\n", "row 4.*again"),
        ("rates", "id,hz\n7.2057594060E+17,1\n", "row 2.*rounded"),
        ("rates", f"id,hz\n{A},1\n5,1\n", "row 3.*no cell"),
        ("rates", f"id,hz,start_s\n{A},1,2\n", "start_s, which would be ignored"),
        ("rates", f"id,hz,pulse_ms,period_ms\n{A},1,5,50\n", "pulse_ms, which would be ignored"),
        ("rates", f"id,hz,On (ms)\n{A},1,5\n", r"On \(ms\), which would be ignored"),
        ("rates", f"id,hz,mv\n{A},1,5\n", "mv, which would be ignored"),
        ("rates", f"id,hz,time_ms\n{A},1,2\n", "time_ms, which would be ignored"),
        ("rates", f"id,hz,start_ms,stop_ms\n{A},1,5,4\n", "row 2.*before its start"),
        ("rates", f"{A},1\n", "no header.*names id, hz"),
        ("rates", "id,hz\n", "no rows"),
        ("rates", "", "empty"),
        ("rates", b"PK\x03\x04", "workbook"),
        ("events", f"id\n{A}\n", "does not say when"),
        ("events", f"id,time\n{A},3\n", "time, which would be ignored"),
        ("events", f"id,step\n{A},1.5\n", "row 2.*not a whole number"),
        ("events", f"id,step\n{A},-1\n", "row 2.*count from 0"),
        ("events", f"id,time_ms\n{A},1\n{A},0.25\n", "row 3.*not a whole number of 0.1 ms"),
        ("events", f"id,step,time_ms\n{A},3,3\n", "row 2.*not its step"),
        ("events", f"trial,id,step\n0,{A},3\n1,{A},3\n", "row 3.*second trial"),
        ("course", "time_ms,hz\n0,1\n5,1\n15,1\n", "row 4.*evenly"),
        ("course", "time_ms,hz\n0,1\n", "no end"),
        ("course", f"id,time_ms,hz\n{A},0,1\n{A},5,1\n", "names cells"),
        ("cells", f"{A}\nroot_id\n{B}\n", "row 1: data stands above the header"),
        ("cells", f"{A}\nroot_id,type\n{B},x\n", "row 1: data stands above the header"),
        ("cells", f"id\n{A}\nid\n{B}\n", "row 3.*not a whole number"),
        ("cells", f"{A},100\n{B},50\n", "no header"),
        ("cells", "7.20576E+17\n", "row 1.*rounded"),
        ("cells", f"{A}\n\n5\n", "row 3.*no cell"),
    ],
)
def test_a_doubtful_table_is_refused(reader, file, kind, text, message):
    with pytest.raises(Error, match=rf"table\.csv.*{message}"):
        getattr(reader, kind)(file(text), *([np.array([A])] if kind == "course" else []))
