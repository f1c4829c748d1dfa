"""Points' times land on one clock in seconds, or the error names the option that settles them."""

import numpy as np
import pytest
from support.rig_files import POINTS, SWEEP_S, UNIX_S, pcd

from bitforbit import Error
from bitforbit.rig.io import info, load_cloud

STAMPS = UNIX_S + 0.25 + np.arange(3) / 8
TIMES = (STAMPS[:, None] + SWEEP_S).ravel()
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def folder(path, field="t", values=None, name=lambda at: f"{STAMPS[at]:.6f}"):
    for at, stamp in enumerate(STAMPS):
        pcd(path / f"{name(at)}.pcd", **({field: values(stamp)} if values else {}))
    return path


def assert_times(cloud, expected=TIMES):
    assert cloud.times.dtype == np.float64
    assert np.abs(cloud.times - expected).max() < 2e-6


@pytest.mark.parametrize(
    "field", ["t", "time", "timestamp", "time_stamp", "offset_time", "Time", "timeStamp"]
)
def test_the_usual_names(tmp_path, field):
    assert_times(load_cloud(folder(tmp_path, field, lambda _: SWEEP_S)))


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize(
    ("unit", "dtype"), [("s", "f8"), ("ms", "f8"), ("us", "f8"), ("us", "i8"), ("ns", "f8"), ("ns", "u8")]
)
def test_every_unit_and_base(tmp_path, unit, dtype, absolute):
    path = folder(
        tmp_path, "time", lambda stamp: ((SWEEP_S + absolute * stamp) * PER_SECOND[unit]).astype(dtype)
    )
    assert_times(load_cloud(path))
    assert (info(path).time_unit, info(path).time_base) == (unit, "absolute" if absolute else "scan")


def test_times_that_run_up_to_the_stamp(tmp_path):
    path = folder(tmp_path, "time", lambda _: (SWEEP_S - 0.125).astype("f4"))
    assert_times(load_cloud(path), TIMES - 0.125)


@pytest.mark.parametrize(
    "values",
    [
        None,
        lambda _: np.zeros(48, "u4"),
        lambda _: np.full(48, np.nan),
        lambda stamp: np.full(48, stamp, "f4"),
    ],
)
def test_missing_or_equal_times_become_the_scan_s_with_a_note(tmp_path, values):
    path = folder(tmp_path, "t", values)
    assert_times(load_cloud(path), np.repeat(STAMPS, 48))
    assert "not corrected" in info(path).notes[0]


@pytest.mark.parametrize("more", [{}, {"t": np.zeros(48, "f4")}])
def test_a_cloud_without_times_is_rejected_only_where_they_are_needed(tmp_path, more):
    path = pcd(tmp_path / "a.pcd", **more)
    assert load_cloud(path).times is None
    with pytest.raises(Error, match=r"no times.*--scan-time-s .*scan_time_s="):
        load_cloud(path, times=True)
    assert_times(load_cloud(path, scan_time_s=5), 5)


@pytest.mark.parametrize(
    ("fields", "flag", "options", "expected"),
    [
        ({"t": SWEEP_S}, "--scan-time-s", {"scan_time_s": 7}, SWEEP_S + 7),
        ({"t": SWEEP_S}, "--time-base", {"time_base": "absolute"}, SWEEP_S),
        (
            {"t": SWEEP_S * 1e3},
            "s or ms with --time-unit",
            {"time_unit": "ms", "scan_time_s": 7},
            SWEEP_S + 7,
        ),
        ({"t": SWEEP_S * 1e3}, "--time-unit", {"time_unit": "s"}, SWEEP_S * 1e3),
        (
            {"t": SWEEP_S, "stamp": SWEEP_S + UNIX_S},
            "--time-field",
            {"time_field": "stamp"},
            SWEEP_S + UNIX_S,
        ),
        # Microseconds past the hour, which are as large as Unix seconds.
        ({"t": 1.7e9 + SWEEP_S * 1e6}, "--time-unit", {"time_unit": "us"}, SWEEP_S + 1700),
        (
            {"t": (UNIX_S + 3000 * SWEEP_S).astype("f4")},
            "float32",
            {"time_field": "none", "scan_time_s": 7},
            7,
        ),
        ({"t": np.full(48, 1.6449175e09)}, "whole seconds", {"time_unit": "s"}, 1.6449175e09),
    ],
)
def test_what_is_ambiguous_is_rejected_and_an_option_settles_it(tmp_path, fields, flag, options, expected):
    path = pcd(tmp_path / "a.pcd", **fields)
    with pytest.raises(Error, match=flag):
        load_cloud(path)
    assert flag in info(path).time_problem
    assert np.array_equal(load_cloud(path, times=False).points, POINTS)
    assert_times(load_cloud(path, **options), expected)


@pytest.mark.parametrize(
    ("fields", "options", "expected"),
    [
        ({"time": SWEEP_S * 100}, {}, SWEEP_S * 100),
        ({"time": SWEEP_S + 345}, {}, SWEEP_S + 345),
        ({"time_ms": SWEEP_S * 1e3}, {"scan_time_s": 7}, SWEEP_S + 7),
        ({"t": (SWEEP_S * 1e9).astype("u4")}, {"scan_time_s": 7}, SWEEP_S + 7),
        ({"time": SWEEP_S * 100}, {"start_s": 1, "stop_s": 2}, SWEEP_S[6:11] * 100),
    ],
)
def test_a_lone_file(tmp_path, fields, options, expected):
    assert_times(load_cloud(pcd(tmp_path / "a.pcd", **fields), **options), expected)


@pytest.mark.parametrize("end", [1, 0.999])
def test_shares_of_a_sweep_are_not_taken_for_seconds(tmp_path, end):
    with pytest.raises(Error, match="--time-unit"):
        load_cloud(folder(tmp_path, "t", lambda _: np.linspace(0, end, 48)))


def test_names_in_local_time_beside_unix_times(tmp_path):
    path = folder(
        tmp_path, "t", lambda stamp: stamp + SWEEP_S, lambda at: f"2023-11-15-06-13-20-{250 + 125 * at}"
    )
    with pytest.raises(Error, match="give 8 with --utc-offset-h"):
        load_cloud(path)
    assert_times(load_cloud(path, utc_offset_h=8))


def test_points_on_another_clock_than_their_scans(tmp_path):
    path = folder(tmp_path, "timestamp", lambda stamp: stamp - UNIX_S + 900 + SWEEP_S)
    with pytest.raises(Error, match=r"different clocks.*--time-base .*time_base="):
        load_cloud(path)
    assert_times(load_cloud(path, time_base="absolute"), TIMES - UNIX_S + 900)
    assert_times(load_cloud(path, time_base="first"))
    assert_times(load_cloud(path, time_base="last"), TIMES - SWEEP_S[-1])


@pytest.mark.parametrize("absolute", [False, True])
def test_a_simulation_s_clock_that_starts_at_zero(tmp_path, absolute):
    path = folder(tmp_path, "t", lambda stamp: SWEEP_S + absolute * (stamp - STAMPS[0]), lambda at: at / 8)
    assert_times(load_cloud(path), TIMES - STAMPS[0])


@pytest.mark.parametrize(
    "name",
    [
        lambda at: f"lidar2_{at:03}_{round(STAMPS[at] * 1000) * 10**6}",
        lambda at: f"n008-2018-08-01-15-16-36-0400__LIDAR_TOP__{round(STAMPS[at] * 1e6)}",
        lambda at: f"{UNIX_S}_{250_000_000 + at * 125_000_000}",
        lambda at: f"2023-11-14-22-13-20-{250 + 125 * at}",
        lambda at: f"20231114_221320.{250 + 125 * at}",
    ],
)
def test_scan_times_in_names(tmp_path, name):
    assert_times(load_cloud(folder(tmp_path, "t", lambda _: SWEEP_S, name)))


def test_a_counter_after_a_date_is_no_fraction_of_a_second(tmp_path):
    path = folder(tmp_path, name=lambda at: f"2023-11-14-22-13-20_{at:03}")
    assert load_cloud(path).times is None


def test_numbers_that_count_scans_are_no_times(tmp_path):
    path = folder(tmp_path, "t", lambda _: SWEEP_S, lambda at: f"{125 * at:06}")
    with pytest.raises(Error, match="--times-file"):
        load_cloud(path)
    assert_times(load_cloud(path, stamp_unit="ms"), TIMES - STAMPS[0])


@pytest.mark.parametrize(
    ("scans", "times", "lines"),
    [
        ("", "times.txt", [f"{stamp:.12e}" for stamp in STAMPS]),
        ("", "times.txt", ["time", *(f"{stamp:.3f}".replace(".", ",") for stamp in STAMPS)]),
        ("velodyne", "times.txt", [f"{at} {stamp:.3f}" for at, stamp in enumerate(STAMPS)]),
        ("data", "timestamps.txt", [f"2023-11-14 22:13:20.{250 + 125 * at}000000" for at in range(3)]),
    ],
)
def test_scan_times_in_a_list(tmp_path, scans, times, lines):
    folder(tmp_path / scans, "t", lambda _: SWEEP_S, lambda at: f"{at:06}")
    (tmp_path / times).write_text("\n".join(lines) + "\n")
    assert_times(load_cloud(tmp_path))
    assert_times(load_cloud(tmp_path / scans, start_s=0.125), TIMES[48:])
    (tmp_path / times).write_text("\n".join(lines[:-1]) + "\n")
    with pytest.raises(Error, match=r"3 scans and .* 2 times"):
        load_cloud(tmp_path)
    assert len(load_cloud(tmp_path, times=False)) == 3 * 48


def test_scans_saved_differently_are_rejected(tmp_path):
    pcd(folder(tmp_path, "t", lambda _: SWEEP_S) / f"{UNIX_S + 1}.5.pcd")
    with pytest.raises(Error, match="all saved alike"):
        load_cloud(tmp_path)
