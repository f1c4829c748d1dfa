import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import loopback
from support.loopback import Reply, files_of, sha256
from support.mishaps import files_limited_to

from bitforbit import Error, brain
from bitforbit.brain.connectome import datasets
from bitforbit.brain.connectome.fetch import fetch

PUBLISHED = dict(datasets.DATASETS)  # before a test has pointed them at its server
EDGES, SIGN_IN = "connections.csv.gz", b"<html>Log in to use this network</html>"


def wiring(seed=0):
    ids, signs, pre, post, weight = loopback.tables(seed)
    edges = {"pre": ids[pre], "post": ids[post], "weight": weight}
    return brain.Connectome.from_frames({"id": ids, "sign": signs}, edges).digest


def checks(fetched):
    return [file.check for file in fetched.files]


@pytest.mark.parametrize("name", PUBLISHED)
def test_after_a_fetch_the_name_opens_the_connectome(server, publish, name):
    files = publish(name)
    with pytest.raises(Error, match=f"has not been fetched.*`bitforbit brain fetch {name}`"):
        brain.load(name)
    server.default_reply = Reply(cut_after=5000)
    fetched = fetch(name)
    assert brain.load(name).digest == brain.load(Path(name)).digest == fetched.connectome.digest == wiring()
    assert {path.name: path.read_bytes() for path in fetched.downloads.iterdir()} == files
    assert fetched.imported and fetched.connectome.name == name and "doi:" in repr(fetched)


@pytest.mark.slow
def test_flywires_own_files_match_and_the_rebuilt_ones_do_not(server, shared, flywire):
    server.files = {path.name: path.read_bytes() for path in Path(flywire.source.path).iterdir()}
    fetched = fetch("flywire-783", accept_changed=True)
    assert checks(fetched) == ["matches", "matches", "changed", "changed"]
    assert (
        brain.load("flywire-783", transmitters="labelled").digest
        == flywire.digest
        != fetched.connectome.digest
    )


def test_a_second_fetch_needs_neither_the_server_nor_the_downloads(server, publish):
    publish("malecns")
    shutil.rmtree(fetch("malecns").downloads.parent)
    server.requests.clear()
    again = fetch("malecns")
    assert not again.imported and checks(again) == ["matches"] * 3 and not server.requests


def test_an_outage_costs_only_the_bytes_that_are_missing(server, publish):
    files = publish("flywire-783")
    server.script += [Reply(), Reply(), Reply(), Reply(cut_after=4000), Reply(503), Reply(503)]
    with pytest.raises(Error, match=r"4,000 bytes so far are kept.*--mirror"):
        fetch("flywire-783", retries=1)
    server.requests.clear()
    assert (fetch("flywire-783").downloads / EDGES).read_bytes() == files[EDGES]
    assert (server.names, server.starts) == ([EDGES], [4000])


def test_a_changed_file_is_refused_until_it_is_accepted(server, publish):
    old, new = publish("flywire-783")[EDGES], files_of("flywire-783", seed=1)[EDGES]
    server.files[EDGES] = new
    for _ in range(2):
        with pytest.raises(
            Error, match=f"{EDGES} has the SHA-256 {sha256(new)}, not {sha256(old)}.*--accept"
        ):
            fetch("flywire-783")
    with pytest.raises(Error, match="has not been fetched"):
        brain.load("flywire-783")
    server.requests.clear()
    accepted = fetch("flywire-783", accept_changed=True)
    assert not server.requests and brain.load("flywire-783").digest == wiring(1)
    assert checks(accepted) == checks(fetch("flywire-783", refresh=True)) == [*["matches"] * 3, "changed"]


def test_a_file_that_was_wrong_only_once_needs_no_accepting(server, publish):
    files = publish("flywire-783")
    server.files[EDGES] = SIGN_IN
    with pytest.raises(Error, match="proxy may have sent something else"):
        fetch("flywire-783")
    server.files = files
    assert sorted(path.name for path in fetch("flywire-783").downloads.iterdir()) == sorted(files)


def test_shius_files_are_pinned_to_a_commit_and_a_hash():
    assert all(
        "/91bdd1e7dcf193f3e7ca5a8933497fcef63b7960/" in PUBLISHED[f"shiu-{n}"].address for n in (630, 783)
    )
    assert PUBLISHED["shiu-783"].files["Connectivity_783.parquet"].startswith("efeb23fb99098e9c")


@pytest.mark.parametrize(
    ("name", "totals"),
    [("flywire-783", "2,700,513 edges and 34,153,566"), ("shiu-783", "15,091,983 edges and 54,492,922")],
)
def test_a_fetch_is_held_to_the_releases_totals(publish, name, totals):
    publish(name)
    assert totals in fetch(name).connectome.source.notes[-1]


@pytest.mark.parametrize("page", [SIGN_IN, b"pre_root_id,post_root_id,syn_count\n"])
def test_accepting_a_sign_in_page_keeps_the_good_downloads(server, publish, page):
    files = publish("flywire-783")
    downloads = fetch("flywire-783").downloads
    server.files[EDGES] = page
    with pytest.raises(Error, match=r"Cannot import flywire-783: .*downloads it again"):
        fetch("flywire-783", refresh=True, accept_changed=True)
    assert {file: (downloads / file).read_bytes() for file in files} == files
    assert not fetch("flywire-783", accept_changed=True).imported
    assert brain.load("flywire-783").digest == wiring()


def test_accepted_files_replace_the_earlier_ones_only_once_they_are_stored(server, publish):
    old = publish("flywire-783")[EDGES]
    downloads = fetch("flywire-783").downloads
    server.files = files_of("flywire-783", seed=1)
    with pytest.raises(Error, match="--accept-changed"):
        fetch("flywire-783", refresh=True)
    with files_limited_to(8000), pytest.raises(Error, match="downloads are kept"):
        fetch("flywire-783", accept_changed=True)
    assert (brain.load("flywire-783").digest, (downloads / EDGES).read_bytes()) == (wiring(), old)
    assert fetch("flywire-783", accept_changed=True).connectome.digest == wiring(1)
    assert {path.name: path.read_bytes() for path in downloads.iterdir()} == server.files


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/self/maps")
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_a_refresh_renames_no_folder_whose_arrays_are_mapped(server, publish, monkeypatch, seed):
    publish("flywire-783")
    store, rename, mapped = fetch("flywire-783").path, Path.rename, []

    def watched(path, target):
        if path == store:
            mapped.append(f"{store}/" in Path("/proc/self/maps").read_text())
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", watched)
    server.files = files_of("flywire-783", seed)
    fetch("flywire-783", refresh=True, accept_changed=True)
    assert mapped == [False]


def test_damage_on_disk_is_repaired(server, publish):
    publish("flywire-783")
    fetched = fetch("flywire-783")
    (fetched.path / "counts.int32").unlink()
    (fetched.path / "signs.int8").write_bytes(b"damaged")
    (fetched.downloads / EDGES).write_bytes(b"")
    server.requests.clear()
    assert fetch("flywire-783").imported and server.names == [EDGES]
    assert brain.load("flywire-783").digest == wiring()


def test_a_disk_that_fills_while_downloading_or_storing_loses_nothing(server, publish):
    edges = list(publish("flywire-783").values())[-1]
    assert len(edges) > 8000
    with files_limited_to(8000), pytest.raises(Error, match=r"Free some space.*8,000 bytes.*--data-dir"):
        fetch("flywire-783")

    def fill_up_before_storing(label, done, total):
        if label == "Storing":
            limit.__enter__()

    limit = files_limited_to(8000)
    try:
        with pytest.raises(Error, match=r"Cannot write .*flywire-783.*downloads are kept"):
            fetch("flywire-783", progress=fill_up_before_storing)
    finally:
        limit.__exit__(None, None, None)
    assert [path.name for path in Path("data").iterdir()] == ["downloads"]
    assert fetch("flywire-783").connectome.digest == wiring() and server.starts == [0, 0, 0, 0, 8000]


def test_of_two_fetches_at_once_one_waits_for_the_other(server, publish):
    files, downloading, waiting = publish("malecns"), threading.Event(), threading.Event()

    def first(label, done, total):
        downloading.set()
        assert waiting.wait(60)

    with ThreadPoolExecutor(1) as pool:
        one = pool.submit(fetch, "malecns", progress=first)
        assert downloading.wait(60)
        other = fetch("malecns", progress=lambda label, *_: label.startswith("Waiting") and waiting.set())
    assert one.result().imported and not other.imported
    assert other.connectome.digest == wiring() and server.names == list(files)


_CHILD = """
import sys, pytest
from support import loopback
from support.mishaps import files_limited_to
from bitforbit.brain.connectome.fetch import fetch

def stall(label, done, total):
    if done >= 10_000:
        print(done, flush=True)
        sys.stdin.read()

loopback.confine(pytest.MonkeyPatch(), sys.argv[1])
fetch("flywire-783", accept_changed=True, progress=stall)
"""


@pytest.mark.slow
def test_a_killed_fetch_is_taken_over_by_one_that_waited(server, publish):
    publish("flywire-783")
    server.script += [Reply(), Reply(), Reply(), Reply(cut_after=10_000, hold=(hold := threading.Event()))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command, pipe = [sys.executable, "-c", _CHILD, server.address], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as child:
        assert child.stdout.readline().strip() == b"10000"
        fetched = fetch("flywire-783", progress=lambda label, *_: label.startswith("Wait") and child.kill())
    hold.set()
    assert fetched.connectome.digest == wiring() and child.returncode
    assert server.names[-1] == EDGES and server.starts[-1] == 10_000


def test_a_mirror_is_an_address_or_a_folder(server, publish, monkeypatch):
    files = publish("shiu-630")
    monkeypatch.setenv("BITFORBIT_MIRROR", server.address + "lab/{name}")
    first = fetch("shiu-630", data_dir="one")
    fetch("shiu-630", data_dir="two", mirror=server.address)
    assert fetch("shiu-630", mirror="one/downloads/{name}").connectome.digest == wiring()
    paths = [f"{folder}/{file}" for folder in ("/lab/shiu-630", "") for file in files]
    assert [path for path, _ in server.requests] == paths and first.path == Path.cwd() / "one" / "shiu-630"


def test_files_that_were_put_in_place_are_not_downloaded(server, publish):
    (folder := Path("data/downloads/shiu-783")).mkdir(parents=True)
    for file, data in publish("shiu-783").items():
        (folder / file).write_bytes(data)
    (folder / "transmitters.csv").write_text("id,transmitter\n1,gaba\n")
    fetched = fetch("shiu-783")
    assert fetched.connectome.digest == wiring() and not server.requests
    assert list(fetched.connectome.source.origin.files) == list(fetched.dataset.files)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "flywire"}, "Did you mean flywire-783"),
        ({"name": ["malecns"]}, "The names: malecns, flywire-783, shiu-630, shiu-783"),
        ({"retries": -1}, "retries is -1"),
        ({"mirror": "ftp://127.0.0.1/"}, "starts with ftp://"),
        ({"mirror": "http://127.0.0.1:port/"}, "Check the address"),
        ({"mirror": "nowhere"}, "There is no file nowhere"),
        ({"mirror": 3}, "The mirror is 3"),
        ({"data_dir": ""}, "is not a path"),
        ({"data_dir": "notes.txt"}, "notes.txt.*another data folder"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(server, arguments, message):
    Path("notes.txt").write_text("mine")
    with pytest.raises(Error, match=message):
        fetch(**{"name": "malecns"} | arguments)
    assert not server.requests


@pytest.mark.parametrize("refresh", [False, True])
@pytest.mark.parametrize("what", ["folder", "connectome", "later format"])
def test_what_a_fetch_did_not_write_is_left_alone(server, publish, what, refresh):
    publish("malecns")
    (place := Path("data/malecns")).mkdir(parents=True)
    if what == "folder":
        (place / "notes.txt").write_text("mine")
    elif what == "connectome":
        brain.Connectome.from_frames({"id": [1], "sign": [1]}).save(place)
    else:
        fields = json.loads((fetch("malecns").path / "manifest.json").read_text())
        (place / "manifest.json").write_text(json.dumps(fields | {"format_version": 99}))
    before, server.requests = {path: path.read_bytes() for path in place.iterdir()}, []
    with pytest.raises(Error, match=r"left alone|from other files|Upgrade"):
        fetch("malecns", refresh=refresh)
    assert {path: path.read_bytes() for path in place.iterdir()} == before and not server.requests


def test_a_path_wins_over_a_name(publish):
    publish("malecns")
    fetch("malecns")
    Path("malecns").mkdir()
    with pytest.raises(Error, match=r"has no table of neurons.*If you meant the published malecns"):
        brain.load("malecns")
    brain.Connectome.from_frames({"id": [1], "sign": [1]}).save("malecns")
    assert brain.load("malecns").n_neurons == 1


@pytest.mark.parametrize(
    ("path", "edges", "message"),
    [
        ("MaleCNS", None, "Did you mean malecns"),
        ("flywire", None, "Did you mean flywire-783"),
        ("shiu_783", None, "Did you mean shiu-783"),
        ("malecns", "edges.csv", "Leave out the edges"),
    ],
)
def test_a_name_that_is_misused_gets_advice(path, edges, message):
    with pytest.raises(Error, match=message):
        brain.load(path, edges=edges)


@pytest.fixture
def saved_run(publish):
    publish("flywire-783")
    cns = fetch("flywire-783").connectome
    run = brain.simulate(brain.load("flywire-783"), brain.Poisson(cns.ids[:50], 200), 20, device="reference")
    assert np.setdiff1d(run.spikes["id"], cns.ids[:50]).size
    return run.save("run")


@pytest.mark.slow
def test_a_run_replays_after_its_connectome_was_refreshed(server, saved_run):
    server.files = files_of("flywire-783", seed=1)
    fetched = fetch("flywire-783", refresh=True, accept_changed=True)
    assert (brain.load("flywire-783").digest, brain.load(fetched.superseded).digest) == (wiring(1), wiring())
    assert brain.replay(saved_run, device="reference")


@pytest.mark.slow
def test_a_run_replays_on_a_machine_with_another_data_folder(saved_run, monkeypatch):
    shutil.rmtree("data")
    monkeypatch.setenv("BITFORBIT_DATA", "elsewhere")
    with pytest.raises(Error, match="`bitforbit brain fetch flywire-783`"):
        brain.replay(saved_run, device="reference")
    fetch("flywire-783")
    assert brain.replay(saved_run, device="reference")
