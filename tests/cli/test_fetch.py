from pathlib import Path

import pytest
from support import loopback

from bitforbit.brain.connectome import datasets


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with loopback.serving(monkeypatch, tmp_path / "data") as server:
        for name in list(datasets.DATASETS):
            loopback.publish(monkeypatch, server, name)
        yield server


def test_the_help_lists_every_name(bitforbit):
    text = bitforbit("brain fetch --help").out
    assert all(name in text for name in datasets.DATASETS)


def test_a_fetch_gives_credit_and_then_the_name_works_in_other_commands(bitforbit):
    early = bitforbit("brain info malecns")
    assert early.status == 2 and "bitforbit brain fetch malecns" in early.err
    fetched = bitforbit("brain fetch malecns")
    assert fetched.status == 0 and "Downloading connectome-weights" in fetched.err
    assert "Licence: CC BY 4.0\nCite: Berg et al. 2026" in fetched.out
    assert "but MaleCNS v1.0 has 166,700 neurons" in fetched.out  # These files are synthetic.
    assert bitforbit("brain info malecns --json").json["digest"] in fetched.out
    run = "brain run malecns --poisson sign=1@100 --duration-ms 5 --device reference --out run"
    assert bitforbit(run).status == 0
    assert bitforbit("brain replay run --device reference").status == 0
    assert bitforbit("brain replay run --device reference --connectome malecns").status == 0
    again = bitforbit("brain fetch malecns")
    assert "fetched already" in again.out and "Cite: Berg" in again.out and "Downloading" not in again.err


def test_json_says_what_was_checked(bitforbit, server):
    result = bitforbit("brain fetch shiu-783 --json").json
    assert [file["check"] for file in result["files"]] == ["matches", "matches"]
    assert all(file["sha256"] == loopback.sha256(server.files[file["name"]]) for file in result["files"])
    assert "MIT" in result["licence"] and "Shiu" in result["citations"][0]
    assert "has 138,639 neurons" in result["notes"][0]  # These files are synthetic.


def test_a_changed_file_exits_with_2_and_the_advice_works(bitforbit, server):
    first = bitforbit("brain fetch flywire-783 --json").json
    server.files |= loopback.files_of("flywire-783", seed=1)
    refused = bitforbit("brain fetch flywire-783 --refresh --json")
    assert refused.status == 2 and "--accept-changed" in refused.json["error"]
    accepted = bitforbit("brain fetch flywire-783 --accept-changed")
    assert accepted.status == 0 and "connections.csv.gz was accepted with another hash" in accepted.out
    assert f"flywire-783-{first['digest'][:12]}" in accepted.out


def test_a_name_that_will_not_find_the_fetch_is_pointed_out(bitforbit, server, tmp_path):
    fetched = bitforbit(f"brain fetch shiu-630 --data-dir big --mirror {server.address}lab --retries 0")
    assert f"set BITFORBIT_DATA to {tmp_path / 'big'}" in fetched.out
    assert all(path.startswith("/lab/") for path, _ in server.requests)
    Path("shiu-630").mkdir()
    assert "holds a shiu-630 of its own" in bitforbit("brain fetch shiu-630").out
