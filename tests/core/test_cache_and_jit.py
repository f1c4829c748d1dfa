import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bitforbit
from bitforbit.core import cache, jit


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BITFORBIT_CACHE", str(tmp_path / "cache"))


def block_the_folder(tmp_path):
    """Permissions do not stop root, and a file in the folder's place stops anybody."""
    (tmp_path / "cache").write_bytes(b"")


def test_what_is_stored_is_loaded(tmp_path):
    assert cache.load("name") is None
    cache.store("name", b"old")
    cache.store("name", b"code")
    assert cache.load("name") == b"code"
    assert list(tmp_path.rglob("*name*")) == [cache.folder() / "name"]


def test_every_part_of_a_key_counts():
    parts = [("ab", "c"), ("a", "bc"), ("c", "ab"), ("ab", "c", ""), ("ab", 1), ("ab", "1")]
    assert len({cache.key(*key) for key in parts * 2}) == len(parts)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data + b"\0", lambda data: data[:-1] + b"?"],
    ids=["empty", "cut", "longer", "changed"],
)
def test_a_damaged_entry_is_a_miss(damage):
    cache.store("name", b"code")
    entry = cache.folder() / "name"
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load("name") is None


def test_a_folder_that_cannot_be_written_stores_nothing(tmp_path):
    block_the_folder(tmp_path)
    cache.store("name", b"code")
    assert cache.load("name") is None


posix_only = pytest.mark.skipif(os.name != "posix", reason="this needs POSIX permissions")
PARTS = ["cache/kernels/name", "cache/kernels", "cache", "."]


@posix_only
@pytest.mark.parametrize("part", PARTS)
def test_a_cache_that_others_can_write_is_not_used(part, tmp_path):
    cache.store("name", b"code")
    mode = (tmp_path / part).stat().st_mode
    (tmp_path / part).chmod(mode | 0o002)
    assert cache.load("name") is None
    if part != PARTS[0]:
        cache.store("other", b"code")
        assert str(tmp_path / part) in cache.problem() and not (cache.folder() / "other").exists()
    (tmp_path / part).chmod(mode)
    assert cache.load("name") == b"code"


@posix_only
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(("owner", "group", "mode"), [(4321, -1, 0o700), (-1, 4321, 0o770)])
def test_a_cache_of_another_user_or_group_is_not_used(part, owner, group, mode, tmp_path):
    cache.store("name", b"code")
    try:
        os.chown(tmp_path / part, owner, group)
    except OSError:
        pytest.skip("only root can give files away")
    (tmp_path / part).chmod(mode)
    assert cache.load("name") is None


@posix_only
def test_a_link_is_judged_by_where_it_leads(tmp_path):
    (target := tmp_path / "open" / "mine").mkdir(0o700, parents=True)
    (tmp_path / "cache").symlink_to(target)
    target.parent.chmod(0o777)
    assert str(target.parent) in cache.problem()
    target.parent.chmod(0o1777)  # As in /tmp, only its owner can replace an entry.
    assert cache.problem() is None


@posix_only
def test_a_lax_umask_does_not_turn_the_cache_off():
    previous = os.umask(0)
    try:
        cache.store("name", b"code")
    finally:
        os.umask(previous)
    assert cache.load("name") == b"code"


@pytest.fixture
def package(tmp_path):
    """A copy of `core`, with a kernel that takes a constant from another file."""
    source, copy = Path(bitforbit.__file__).parent, tmp_path / "copy" / "bitforbit"
    shutil.copytree(source / "core", copy / "core")
    shutil.copy(source / "__init__.py", copy)
    (copy / "factor.py").write_text("FACTOR = 2")
    (copy / "probe.py").write_text(
        "from bitforbit.core.jit import kernel\nfrom bitforbit.factor import FACTOR\n"
        "@kernel\ndef times(x):\n    return FACTOR * x\n"
    )
    return copy


def in_new_process(package):
    """The kernel's result, and how often it was compiled."""
    code = "from bitforbit.probe import times; print(times(21), sum(times.stats.cache_misses.values()))"
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return tuple(map(int, done.stdout.split()))


@pytest.mark.slow
def test_a_kernel_is_compiled_again_only_after_damage_or_an_edit(package):
    assert in_new_process(package) == (42, 1)
    assert in_new_process(package) == (42, 0)
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-10])
    assert in_new_process(package) == (42, 1)
    assert cache.load(entry.name) is not None
    (package / "factor.py").write_text("FACTOR = 10")
    assert in_new_process(package) == (210, 1)


@pytest.mark.slow
def test_a_kernel_runs_without_a_cache(package, tmp_path):
    block_the_folder(tmp_path)
    assert in_new_process(package) == (42, 1)


def test_code_from_outside_the_package_is_not_cached():
    assert jit.kernel(lambda x: x + 1)(1) == 2
    assert not cache.folder().exists()


def test_a_closure_must_name_its_variant():
    step = 3
    with pytest.raises(TypeError, match="closure"):
        jit.kernel(lambda x: x + step)
    assert jit.kernel(lambda x: x + step, "3")(1) == 4


@jit.routine
def product_less_one(x):
    return x * x - 1.0


def test_kernels_and_routines_round_each_operation_and_never_raise():
    @jit.kernel
    def awkward(x, zero):
        return product_less_one(x), (x + 1e30) - 1e30, x / zero

    x = 1 + 2.0**-30
    assert awkward(x, 0.0) == (2.0**-29, 0.0, np.inf)
