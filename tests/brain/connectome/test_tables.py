"""Tables as people save them give the clean file's result, or a refusal that names file and row."""

import bz2
import csv
import gzip
import lzma
import zlib

import pandas as pd
import pytest

from bitforbit import Error, brain
from bitforbit.brain.connectome.io import text

TEXTS = {
    "windows": lambda each: each.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda each: each.replace("\n", "\r").encode(),
    "utf-16": lambda each: each.encode("utf-16"),
    "cp1252": lambda each: each.encode("cp1252"),
    "decomposed": lambda each: each.replace("ü", "u\u0308").encode(),
    "title": lambda each: f"Weight of each type, by id\n\n{each}".encode(),
    "excel's separator line": lambda each: f"sep=,\n{each}".encode(),
    "blank rows": lambda each: (each.replace("\n", "\n\n,,\n  \n", 7) + "\n\n").encode(),
    "comment": lambda each: each.replace("\n", "\n# checked, twice, today\n", 1).encode(),
    "trailing separator": lambda each: each.replace("\n", ",\n").encode(),
    "no last line break": lambda each: each.rstrip().encode(),
    "gzip": lambda each: gzip.compress(each.encode()),
    "bzip2": lambda each: bz2.compress(each.encode()),
    "xz": lambda each: lzma.compress(each.encode()),
}
FRAMES = {
    "semicolons.csv": lambda frame, path: frame.to_csv(path, sep=";", index=False),
    "tabs.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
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


@pytest.fixture(params=[100, 1 << 22], ids=["many blocks", "one block"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", request.param)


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


def test_one_rounded_end_is_not_dropped_as_a_stranger(folder, edges):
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


def test_a_truncated_archive_is_refused_at_the_row_where_it_ends(folder):
    path = folder / "edges.csv"
    path.write_bytes(cut := gzip.compress(path.read_bytes())[:-500])
    row = zlib.decompressobj(31).decompress(cut).count(b"\n") + 1
    with pytest.raises(Error, match=f"edges.csv is truncated or damaged in row {row} "):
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
        (b"pre,post\n1,2\n", "no column weight"),
        (b"pre,post,weight,Weight\n1,2,3,4\n", "2 columns named weight"),
        (b"pre,post,weight\n1,2,3,4\n", "row 2: 4 values"),
        (b'pre,post,weight\n1,2,"3"4\n', "row 2: .*quote"),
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
