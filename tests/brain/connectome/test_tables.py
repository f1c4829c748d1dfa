"""Tables as people save them give the clean file's result, or an error that names file and row."""

import bz2
import csv
import gzip
import lzma
import re

import pandas as pd
import pytest
from pyarrow import feather

from bitforbit import Error, brain
from bitforbit.core import delimited

TEXTS = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
    "decomposed": lambda text: text.replace("ü", "u\u0308").encode(),
    "title": lambda text: f"Weight of each type, by id\n\n{text}".encode(),
    "excel's separator line": lambda text: f"sep=,\n{text}".encode(),
    "blank rows": lambda text: (text.replace("\n", "\n\n,,\n  \n", 7) + "\n\n").encode(),
    "comment": lambda text: text.replace("\n", "\n# checked, twice, today\n", 1).encode(),
    "trailing separator": lambda text: text.replace("\n", ",\n").encode(),
    "no last line break": lambda text: text.rstrip().encode(),
    "utf-16, big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "comment above": lambda text: f"# id and pre and post\n{text}".encode(),
    "trailing separator below the header": lambda text: (
        text.replace("\n", ",\n").replace(",\n", "\n", 1).encode()
    ),
    "spaces after separators": lambda text: re.sub(r',(?=["0-9])', ", ", text).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}
FRAMES = {
    "semicolons.csv": lambda frame, path: frame.to_csv(path, sep=";", index=False),
    "tabs.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "spaces.txt": lambda frame, path: frame.to_csv(path, sep=" ", na_rep="NA", index=False),
    "unpacked.csv.gz": lambda frame, path: frame.to_csv(path, index=False, compression=None),
    "bars.txt": lambda frame, path: frame.to_csv(path, sep="|", index=False),
    "quoted.csv": lambda frame, path: frame.to_csv(path, quoting=csv.QUOTE_ALL, index=False),
    "from R.csv": lambda frame, path: frame.to_csv(path, na_rep="NA"),
    "capitals.CSV": lambda frame, path: frame.rename(columns=lambda c: f" {c.upper()} ").to_csv(path),
    "name first.csv": lambda frame, path: frame[[*frame.columns[1:], frame.columns[0]]].to_csv(
        path, index=False
    ),
    "packed.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "plain.parquet": lambda frame, path: frame.to_parquet(path),
    "gaps.parquet": lambda frame, path: (
        frame.convert_dtypes().reindex(range(-2, len(frame))).to_parquet(path)
    ),
    "plain.feather": lambda frame, path: frame.to_feather(path, chunksize=7),
    "categories.feather": lambda frame, path: frame.astype("category").to_feather(path),
}


@pytest.fixture(params=[2000, 1 << 22], ids=["many blocks", "one block"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", request.param)


def put(path, row, column, value):
    """Change one value. Rows count as in a spreadsheet."""
    frame = pd.read_csv(path, dtype=str)
    frame.loc[row - 2, column] = value
    frame.to_csv(path, index=False)


@pytest.mark.parametrize("form", TEXTS)
def test_text_in_any_form_gives_the_clean_result(folder, check, form, blocks):
    for path in folder.iterdir():
        path.write_bytes(TEXTS[form](path.read_text(encoding="utf-8")))
    check(brain.load(folder))


@pytest.mark.parametrize("name", FRAMES)
def test_frames_saved_in_any_form_and_name_give_the_clean_result(tmp_path, neurons, edges, check, name):
    FRAMES[name](neurons, tmp_path / f"a {name}")
    FRAMES[name](edges, tmp_path / f"b {name}")
    check(brain.load(tmp_path))


def test_a_quoted_value_may_hold_line_breaks(folder, neurons, check, blocks):
    neurons["type"] = "one,\n" + "two " * 40 + "three"
    neurons.to_csv(folder / "neurons.csv", index=False)
    check(brain.load(folder))


@pytest.mark.parametrize(
    ("file", "column", "value", "cause"),
    [
        ("neurons.csv", "id", "7.20576E+17", "rounded"),
        ("neurons.csv", "id", "720575940604735660.0", "rounded"),
        ("neurons.csv", "id", "9" * 20, "64-bit"),
        ("neurons.csv", "id", None, "blank"),
        ("neurons.csv", "transmitter", "glycine", "unknown transmitter"),
        ("edges.csv", "weight", "-4", "negative"),
        ("edges.csv", "weight", "2.5", "whole number"),
        ("edges.csv", "weight", "1,234", "thousands or decimals"),
        ("edges.csv", "weight", "0x10", "whole number"),
        ("edges.csv", "weight", str(2**31), r"below 2\^31"),
        ("edges.csv", "weight", None, "blank"),
        ("edges.csv", "pre", "#REF!", "whole number"),
    ],
)
def test_a_bad_value_is_refused_by_file_and_row(folder, file, column, value, cause, blocks):
    put(folder / file, 41, column, value)
    with pytest.raises(Error, match=f"{file}, row 41: {column} .*{cause}"):
        brain.load(folder)


def test_row_numbers_count_titles_and_blank_rows(folder):
    (folder / "edges.csv").write_text("Edges\n\npre,post,weight\n\n1,2,3\n1,2,-3\n")
    with pytest.raises(Error, match=r"edges\.csv, row 6:"):
        brain.load(folder)


def test_a_duplicate_id_names_both_rows(folder, neurons):
    put(folder / "neurons.csv", 30, "id", str(neurons["id"][3]))
    with pytest.raises(Error, match=r"neurons\.csv, row 30: .*duplicate of the id in row 5\."):
        brain.load(folder)


@pytest.mark.parametrize(
    "rounding", [lambda ids: ids // 1000 * 1000, lambda ids: ids.astype(float).astype(int)]
)
def test_ids_rounded_alike_in_both_tables_are_refused(folder, neurons, edges, rounding):
    neurons.assign(id=rounding(neurons["id"])).to_csv(folder / "neurons.csv")
    edges.assign(pre=rounding(edges["pre"]), post=rounding(edges["post"])).to_csv(folder / "edges.csv")
    with pytest.raises(Error, match=r"neurons\.csv, row 2: .*rounded"):
        brain.load(folder)


def test_one_rounded_end_is_not_dropped_as_unknown(folder, edges):
    put(folder / "edges.csv", 9, "post", str(edges["post"][7] // 1000 * 1000))
    with pytest.raises(Error, match=r"edges\.csv, row 9: .*rounded"):
        brain.load(folder)


def test_float_ids_in_a_binary_file_are_refused(folder, neurons):
    neurons.astype({"id": float}).to_parquet(folder / "cells.parquet")
    with pytest.raises(Error, match=r"cells\.parquet, row 1: .*rounded"):
        brain.load(folder / "cells.parquet")


@pytest.mark.parametrize("name", ["plain.parquet", "plain.feather"])
def test_a_truncated_binary_file_is_refused(folder, edges, name):
    FRAMES[name](edges, path := folder / name)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(Error, match=f"{name} is truncated"):
        brain.load(folder / "neurons.csv", edges=path)


def test_a_truncated_archive_is_refused(folder):
    path = folder / "edges.csv"
    path.write_bytes(gzip.compress(path.read_bytes())[:-500])
    with pytest.raises(Error, match=r"edges\.csv is truncated or damaged"):
        brain.load(folder)


def test_text_cut_within_a_row_is_refused_or_remarked_on(folder):
    whole = (path := folder / "edges.csv").read_bytes()
    path.write_bytes(whole[:-10])
    with pytest.raises(Error, match=r"edges\.csv, row 401: .*truncated"):
        brain.load(folder)
    path.write_bytes(whole[:-2])  # Nothing tells this from a file saved without a last line break.
    assert any("no line break" in note for note in brain.load(folder).source.notes)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"1,2,3\n", "no header"),
        (b"1,2,3\n2,3,4\n3,1,1\n", "no header"),
        (b"pre,post\n1,2\n", "no column weight"),
        (b"pre,post,weight,Weight\n1,2,3,4\n", "2 columns named weight"),
        (b"pre,post,weight\n1,2,3,4\n", "row 2: 4 values"),
        (b'pre,post,weight\n1,2,"3"4\n', "row 2: .*quote"),
        (b'pre,post,weight,note\n\n1,2,3,"open\n4,5,6,\n', "row 3: .*quote"),
        (b"pre,post,weight\n1,2,3\0\n", "NUL"),
        (b"pre,post,weight\n1,2,3\n", "no edge joins two"),
        (b"PK\x03\x04", "workbook"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_table_of_these_edges_is_refused(folder, content, cause):
    (folder / "edges.csv").write_bytes(content)
    with pytest.raises(Error, match=f"edges.csv.*{cause}"):
        brain.load(folder)


def test_dropped_edges_are_counted_and_reported(folder, neurons, check):
    known = neurons["id"][0]
    with (folder / "edges.csv").open("a") as file:
        file.write(f"{known},5,7\n6,{known},4\n{known},{known},0\n")
    check(cns := brain.load(folder))
    assert cns.source.dropped_edges == 3
    assert "3 edges dropped" in repr(cns)
    assert "dropped 2 of 403 edges (11 synapses)" in cns.source.notes[0]
    assert "row 402" in cns.source.notes[0]


def test_aligned_columns_are_read(tmp_path):
    (path := tmp_path / "list.txt").write_text('  pre   post\tweight \n  "a b"    c\t 3  \n\n c\tc  4\n')
    cns = brain.load(path)
    assert (cns.neurons["name"].tolist(), cns.counts.tolist()) == (["a b", "c"], [3, 4])


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (["1,000,000", "1 000"], [10**6, 1000]),
        (["5.000", "0.000"], [5]),
        (["5.000", "7.000"], None),
        (["1,000", "7"], None),
    ],
)
def test_a_mark_before_three_digits_needs_proof(weights, expected):
    edges = {"pre": [1, 1], "post": [1, 2], "weight": weights}
    if expected:
        assert brain.Connectome.from_frames(edges=edges).counts.tolist() == expected
    else:
        with pytest.raises(Error, match=r"row 0: .*thousands or decimals"):
            brain.Connectome.from_frames(edges=edges)


@pytest.mark.parametrize("row", [b"1,2,3\n", b"8,9,3\n", b"\n", b"# comment\n", b" ,\n", b"#x\n"])
@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress])
def test_a_small_archive_of_one_repeated_row_is_refused_early(tmp_path, monkeypatch, row, compress):
    monkeypatch.setattr(delimited, "SMALL_BYTES", 1 << 20)
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 1 << 16)
    (tmp_path / "neurons.csv").write_text("id,sign\n1,1\n2,1\n")
    (tmp_path / "edges.csv").write_bytes(compress(b"pre,post,weight\n1,2,3\n") + compress(row * 20_000) * 10)
    with pytest.raises(Error, match=r"edges\.csv unpacks to over 1 MB"):
        brain.load(tmp_path)


@pytest.mark.parametrize("save", [pd.DataFrame.to_parquet, feather.write_feather])
def test_a_small_binary_table_of_one_repeated_row_is_refused_early(tmp_path, monkeypatch, save):
    monkeypatch.setattr(delimited, "SMALL_BYTES", 1 << 20)
    save(pd.DataFrame({"pre": 1, "post": 2, "weight": [3] * 100_000}), tmp_path / "edges")
    with pytest.raises(Error, match="edges unpacks to over 1 MB"):
        brain.load(tmp_path / "edges")
