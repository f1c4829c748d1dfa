import gzip
import shutil
import socket
import ssl
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from support.loopback import HOST, Reply, Server, sha256

from bitforbit import Error
from bitforbit.core import download as module
from bitforbit.core.download import download

DATA, OTHER = (np.random.default_rng(seed).bytes(200_000) for seed in (1, 2))
FILE = Path("file.bin")


@pytest.fixture
def get(server):
    server.files["file.bin"] = DATA

    def get(*expected, **options):
        digest = download(server.address + "file.bin", FILE, [sha256(data) for data in expected], **options)
        assert digest == sha256(FILE.read_bytes())
        assert list(Path().iterdir()) == [FILE]
        return FILE.read_bytes()

    return get


@pytest.fixture
def stop_at(server, get):
    """Leaves the first bytes of a download behind, as an outage does."""

    def stop_at(size, **reply):
        server.script += [Reply(cut_after=size, **reply), Reply(503)]
        with pytest.raises(Error, match=f"503 Service Unavailable.*The {size:,} bytes so far are kept"):
            get(retries=0)
        assert not FILE.exists()
        server.requests.clear()

    return stop_at


def test_progress_counts_the_bytes_across_a_cut(server, get):
    server.script.append(Reply(cut_after=70_000))
    seen = []
    assert get(progress=lambda *report: seen.append(report)) == DATA
    done = [done for label, done, total in seen if (label, total) == ("Downloading file.bin", len(DATA))]
    assert done == sorted(done) and {0, 70_000, len(DATA)} <= set(done)


def test_a_download_that_gets_further_is_never_given_up(server, get):
    server.default_reply = Reply(cut_after=30_000)
    assert get(retries=0) == DATA
    assert server.starts == list(range(0, len(DATA), 30_000))


def test_a_later_call_goes_on_where_one_stopped(server, get, stop_at):
    stop_at(12_345)
    assert get() == DATA and server.starts == [12_345]


def test_an_interrupt_keeps_what_has_arrived(server, get):
    def interrupt(label, done, total):
        if done:
            raise KeyboardInterrupt(done)

    with pytest.raises(KeyboardInterrupt) as stop:
        get(progress=interrupt)
    assert get() == DATA and server.starts == [0, *stop.value.args]


def test_an_interrupt_after_the_last_byte_costs_no_second_download(server, get):
    def interrupt(label, done, total):
        if label.startswith("Checking"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get(DATA, progress=interrupt)
    assert get(DATA) == DATA and server.starts == [0, len(DATA)]


def test_a_server_that_ignores_ranges_is_read_from_the_start(server, get):
    server.script += [Reply(cut_after=50_000), Reply(ranges=False)]
    assert get() == DATA and server.starts == [0, 50_000]


def test_a_server_that_ignores_ranges_and_always_cuts_is_given_up(server, get):
    server.default_reply = Reply(ranges=False, cut_after=50_000)
    with pytest.raises(Error, match=r"Cannot download .*file\.bin.*Check the network"):
        get(retries=3)
    assert len(server.requests) == 5 and not FILE.exists()


@pytest.mark.parametrize("reply", [Reply(shift=-7), Reply(shift=7), Reply(416), Reply(gzipped=True)])
def test_bytes_that_do_not_follow_ours_are_not_appended(server, get, stop_at, reply):
    stop_at(50_000)
    server.script.append(reply)
    assert get() == DATA and server.starts == [50_000, 0]


def test_a_server_that_sends_less_than_was_asked_is_asked_for_the_rest(server, get, stop_at):
    stop_at(50_000)
    server.default_reply = Reply(max_range=100_000)
    assert get() == DATA and server.starts == [50_000, 150_000]


@pytest.mark.parametrize("stamps", [True, False])
@pytest.mark.parametrize("expected", [(), (DATA,), (OTHER,)], ids=["no hash", "old hash", "new hash"])
@pytest.mark.parametrize("size", [len(OTHER), 1000])
def test_two_versions_of_a_file_are_never_spliced(server, get, stop_at, stamps, expected, size):
    stop_at(50_000, stamps=stamps)
    server.files["file.bin"], server.default_reply = OTHER[:size], Reply(stamps=stamps)
    assert get(*expected) == OTHER[:size]


def test_a_hash_lets_a_server_without_stamps_resume(server, get, stop_at):
    stop_at(50_000, stamps=False)
    server.default_reply = Reply(stamps=False)
    assert get(DATA) == DATA and server.starts == [50_000]


def test_a_part_that_was_damaged_on_disk_is_not_taken_for_a_changed_file(server, get, stop_at):
    stop_at(50_000)
    Path("file.bin.part").write_bytes(bytes(50_000))
    assert get(DATA) == DATA and server.starts == [50_000, 0]


def test_a_cut_that_the_server_hides_is_found_by_the_hash(server, get):
    server.script.append(Reply(length=False, cut_after=50_000))
    assert get(DATA) == DATA


def test_a_file_that_has_changed_is_downloaded_once(server, get):
    assert get(OTHER) == DATA and server.starts == [0]


def test_content_encoding_is_undone(server, get):
    server.default_reply = Reply(gzipped=True)
    assert get() == DATA


def test_a_gz_file_is_kept_as_it_is_even_if_it_is_labelled_as_compressed(server):
    server.files["a.csv.gz"] = packed = gzip.compress(DATA)
    server.default_reply = Reply(headers={"Content-Encoding": "gzip"}, cut_after=150_000)
    assert download(server.address + "a.csv.gz", FILE) == sha256(packed)
    assert server.starts == [0, 150_000] and server.requests[0][1]["Accept-Encoding"] == "gzip"


def test_pauses_grow_and_follow_retry_after_up_to_a_limit(server, get):
    server.script += [Reply(500), Reply(502), Reply(503)]
    server.script += [Reply(429, {"Retry-After": wait}) for wait in ("17", "86400")]
    assert get() == DATA and server.pauses == [1, 2, 4, 17, 60]


def test_a_bare_429_means_waiting_and_is_no_fault_of_the_network(server):
    server.default_reply = Reply(429)
    with pytest.raises(Error, match="Wait a few minutes") as raised:
        download(server.address + "file.bin", FILE, retries=2)
    assert server.pauses == [60, 60] and "network" not in str(raised.value)


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_lasting_error_is_not_tried_again_and_its_password_is_not_shown(server, status):
    server.default_reply = Reply(status)
    with pytest.raises(Error, match=f"{server.address}file.bin: the server answered {status}") as raised:
        download(server.address.replace("//", "//me:sesame@") + "file.bin", FILE)
    assert "sesame" not in str(raised.value) and len(server.requests) == 1 and not list(Path().iterdir())


def test_redirects_are_followed_but_not_in_a_circle(server, get, stop_at):
    stop_at(50_000)
    server.script.append(redirect := Reply(302, {"Location": "/moved/file.bin"}))
    assert get() == DATA and server.starts == [50_000, 50_000]
    server.default_reply = redirect
    with pytest.raises(Error, match="redirects"):
        get()
    assert FILE.read_bytes() == DATA


def test_a_server_that_falls_silent_is_asked_again(server, get, monkeypatch):
    monkeypatch.setattr(module, "TIMEOUT_S", 0.3)
    server.script.append(Reply(cut_after=50_000, hold=(hold := threading.Event())))
    seen = []
    assert get(progress=lambda label, *_: seen.append(label)) == DATA
    hold.set()
    assert "Trying file.bin again: timed out" in seen


def test_a_server_that_is_down_is_tried_as_often_as_asked(server):
    with socket.socket() as deaf:
        deaf.bind((HOST, 0))
        with pytest.raises(Error, match="Check the network"):
            download(f"http://{HOST}:{deaf.getsockname()[1]}/file.bin", FILE, retries=2)
    assert len(server.pauses) == 2


def test_the_users_proxy_is_used_and_a_wrong_one_is_named(server, get, monkeypatch):
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv("http_proxy", server.address)
    assert get() == DATA and server.requests[0][0] == server.address + "file.bin"  # as a proxy is asked
    monkeypatch.setenv("http_proxy", server.address.replace("http", "gopher"))
    with pytest.raises(Error, match="HTTP_PROXY"):
        get()


@pytest.mark.skipif(not shutil.which("openssl"), reason="no openssl to make a certificate with")
def test_a_certificate_must_be_trusted(server, monkeypatch):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:{HOST}"]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    with Server() as secure:
        secure.socket = context.wrap_socket(secure.socket, server_side=True)
        secure.files["file.bin"], url = DATA, secure.address.replace("http", "https") + "file.bin"
        threading.Thread(target=secure.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(Error, match=r"not trusted.*SSL_CERT_FILE"):
            download(url, FILE)
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        assert download(url, FILE) == sha256(DATA) and not server.pauses
        secure.shutdown()


def test_a_file_that_cannot_fit_is_refused_before_its_first_byte(get, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(Error, match=r"needs 200,000 more bytes, and 1,000 are free\. Free some space"):
        get()
    assert not list(Path().iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no device that is always full")
def test_a_full_disk_is_named_and_not_tried_again(server, get):
    Path("file.bin.part").symlink_to("/dev/full")
    with pytest.raises(Error, match=r"No space left on device\. Free some space"):
        get()
    assert len(server.requests) == 1 and not FILE.exists()
