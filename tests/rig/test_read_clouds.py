"""Points come out of every kind of file as they went in, and a damaged file is refused."""

import io
import struct
import subprocess
import sys
import zipfile

import lzf
import numpy as np
import pytest
from support.rig_files import POINTS, SWEEP_S, UNIX_S, pcd, table

from bitforbit import Error
from bitforbit.rig.io import info, load_cloud, scan

TIMES = UNIX_S + SWEEP_S
ENCODINGS = ["ascii", "binary", "binary_compressed"]
PADDED = np.dtype(
    [
        ("x", "<f4"),
        ("a", "u1", 3),
        ("y", "<f4"),
        ("normal", "<f4", 3),
        ("z", "<f4"),
        ("b", "u1", 5),
        ("t", "<u8"),
    ]
)


def assert_same(cloud, points=POINTS, times=TIMES):
    assert cloud.points.dtype == points.dtype
    assert np.array_equal(cloud.points, points)
    assert cloud.times is None if times is None else np.array_equal(cloud.times, times)


def by_hand(encoding, keep_padding=False):
    """An organised PCD with padding, a field of three values, and Unix nanoseconds."""
    rows = np.ones(48, PADDED)
    rows["x"], rows["y"], rows["z"] = POINTS.T
    rows["t"] = UNIX_S * 10**9 + np.arange(48) * 1_953_125
    data = rows.tobytes() + bytes(100)
    if encoding == "ascii":
        lines = ([str(value) for name in PADDED.names for value in np.ravel(row[name])] for row in rows)
        data = "".join(" \t".join(line) + " \r\n" for line in lines).encode()
    if encoding == "binary_compressed":
        planes = b"".join(rows[name].tobytes() for name in PADDED.names if keep_padding or name not in "ab")
        packed = lzf.compress(planes, 2 * len(planes))
        data = struct.pack("<II", len(packed), len(planes)) + packed
    header = (
        "# .PCD v0.7\nVERSION .7\nFIELDS x _ y normal z _ t\nSIZE 4 1 4 4 4 1 8\nTYPE F U F F F U U\n"
        f"COUNT 1 3 1 3 1 5 1\nWIDTH 12\nHEIGHT 4\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 48\nDATA {encoding}\n"
    )
    return header.encode() + data


def ply(encoding):
    """With an element before the vertices, and faces of two sizes after them."""
    header = (
        f"ply\nformat {encoding} 1.0\ncomment synthetic\nelement camera 1\nproperty short id\n"
        "element vertex 48\nproperty float x\nproperty float32 y\nproperty float z\n"
        "property double scalar_Time\nelement face 2\nproperty list uchar int vertex_indices\nend_header\n"
    ).encode()
    rows = table(time=TIMES)
    if encoding == "ascii":
        lines = ["7", *(" ".join(map(str, row)) for row in rows), "3 0 1 2", "4 0 1 2 3", ""]
        return header + "\n".join(lines).encode()
    order = ">" if "big" in encoding else "<"
    faces = struct.pack(f"{order}B3iB4i", 3, 0, 1, 2, 4, 0, 1, 2, 3)
    return (
        header + struct.pack(f"{order}h", 7) + rows.astype(rows.dtype.newbyteorder(order)).tobytes() + faces
    )


def saved(path, data):
    path.write_bytes(data)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_pcd_from_pypcd4(tmp_path, encoding):
    pypcd4, path = pytest.importorskip("pypcd4"), tmp_path / "a.pcd"
    # It prints ten decimals, and compresses only what shrinks.
    points = np.tile(np.round(POINTS * 64) / 64, (4, 1))
    rows = table(points, ring=np.zeros(192, "u2"), timestamp=np.tile(TIMES, 4))
    columns = [rows[name] for name in rows.dtype.names]
    cloud = pypcd4.PointCloud.from_points(columns, rows.dtype.names, [column.dtype for column in columns])
    cloud.save(path, pypcd4.Encoding(encoding))
    assert_same(load_cloud(path), points, np.tile(TIMES, 4))
    assert info(path).format == f"PCD {encoding}"


@pytest.mark.parametrize(
    ("encoding", "keep"), [*((encoding, False) for encoding in ENCODINGS), (ENCODINGS[2], True)]
)
def test_organised_pcd_with_padding_and_counts(tmp_path, encoding, keep):
    assert_same(load_cloud(saved(tmp_path / "any name", by_hand(encoding, keep))))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["top", "left", "right"])
def test_the_real_scans_equal_what_pypcd4_reads(shared, name):
    path = shared / "rig" / "car" / f"{name}.pcd"
    theirs = pytest.importorskip("pypcd4").PointCloud.from_path(path)
    assert_same(load_cloud(path), theirs.numpy(("x", "y", "z")), theirs.pc_data["timestamp"])


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_with_times_and_other_elements(tmp_path, encoding):
    assert_same(load_cloud(saved(tmp_path / "a.ply", ply(encoding))))


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_ply_from_trimesh(tmp_path, encoding):
    trimesh = pytest.importorskip("trimesh")
    points = np.round(POINTS * 64) / 64
    mesh = trimesh.Trimesh(points, [[0, 1, 2]], process=False)
    for shape in (mesh, trimesh.PointCloud(points, colors=np.full((48, 4), 200))):
        path = saved(tmp_path / "a.ply", shape.export(file_type="ply", encoding=encoding))
        assert_same(load_cloud(path), points, None)


def test_bare_floats(tmp_path):
    for name, width in (("kitti.bin", 4), ("nuscenes.pcd.bin", 5)):
        np.pad(POINTS, [(0, 0), (0, width - 3)], constant_values=0.5).tofile(tmp_path / name)
        assert_same(load_cloud(tmp_path / name), times=None)


@pytest.mark.parametrize("rows", [POINTS, np.c_[POINTS, POINTS[:, :2] ** 2], np.c_[POINTS, SWEEP_S]])
def test_bare_floats_of_another_layout_are_not_taken_for_kitti(tmp_path, rows):
    rows.tofile(tmp_path / "a.bin")
    with pytest.raises(Error, match=r"--columns .*columns="):
        load_cloud(tmp_path / "a.bin")


def test_bare_floats_with_named_columns(tmp_path):
    np.c_[SWEEP_S, POINTS, SWEEP_S].astype("<f4").tofile(tmp_path / "a.bin")
    assert_same(load_cloud(tmp_path / "a.bin", columns="time,x,y,z,_", scan_time_s=UNIX_S))


@pytest.mark.parametrize(
    "array", [POINTS, np.asfortranarray(POINTS), POINTS.astype(">f4"), POINTS.reshape(4, 12, 3)]
)
def test_plain_arrays(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    assert_same(load_cloud(tmp_path / "a.npy"), times=None)


def test_arrays_with_times(tmp_path):
    np.save(tmp_path / "a.npy", table(t=TIMES).reshape(4, 12))
    np.savez(tmp_path / "b.npz", points=POINTS, times=TIMES, names=np.array([{}]))
    np.savez_compressed(tmp_path / "c.npz", x=POINTS[:, 0], y=POINTS[:, 1], z=POINTS[:, 2], t=TIMES)
    for name in ("a.npy", "b.npz", "c.npz"):
        assert_same(load_cloud(tmp_path / name))


def test_a_plain_array_s_times_are_read_only_by_name(tmp_path):
    np.save(path := tmp_path / "a.npy", np.c_[POINTS, TIMES])
    assert load_cloud(path).times is None
    assert "--columns" in info(path).notes[0]
    np.save(path, np.c_[TIMES, POINTS])
    with pytest.raises(Error, match="like a time"):
        load_cloud(path)
    assert_same(load_cloud(path, columns=["t", "x", "y", "z"]), POINTS.astype(np.float64))


def test_pickles_are_rejected(tmp_path):
    np.save(tmp_path / "a.npy", POINTS.astype(object))
    np.savez(tmp_path / "a.npz", points=POINTS.astype(object))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(Error, match="Python objects"):
            load_cloud(tmp_path / name)


def test_points_that_are_no_returns_are_dropped_and_counted(tmp_path):
    points, times = POINTS.copy(), TIMES.copy()
    points[0], points[1, 2], points[2, 0], times[:4] = 0, np.nan, np.inf, 0
    path = pcd(tmp_path / "a.pcd", points, time=times)
    assert_same(load_cloud(path), POINTS[4:], TIMES[4:])
    assert (info(path).points, info(path).dropped_points) == (44, 4)
    with pytest.raises(Error, match="no points, apart from 48"):
        load_cloud(pcd(path, 0 * POINTS))


def test_utm_is_rejected_in_float32_and_kept_where_its_digits_are(tmp_path):
    world = POINTS + np.array([500_000.0, 5_400_000.0, 0.0])
    path = pcd(tmp_path / "a.pcd", world.astype(np.float32))
    with pytest.raises(Error, match=r"float32.*--allow-coarse"):
        load_cloud(path)
    assert len(load_cloud(path, allow_coarse=True)) == 48
    pcd(path, world, "ascii")
    path.write_text(path.read_text().replace("SIZE 8 8 8", "SIZE 4 4 4"))
    assert np.abs(load_cloud(path).points - world).max() < 1e-8
    assert "sensor's own frame" in info(path).notes[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"POINTS 48", b"POINTS 47", "WIDTH x HEIGHT is 48"),
        (b"WIDTH 12", b"WIDTH -12", "no count"),
        (b"4\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 48", b"999999999999", "limit is 200,000,000"),
        (b"4\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 48", b"9999999", "truncated|cannot unpack"),
        (b"4\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 48", b"3", "more data|48 rows|cannot unpack"),
        (b"COUNT 1 3", b"COUNT 1 4000000000", "bytes a point"),
        (b"SIZE 4 1", b"SIZE 4", "SIZE does not have one entry"),
        (b"SIZE 4 1", b"SIZE 3 1", "unknown type"),
        (b"FIELDS x", b"FIELDS u", "one x, one y and one z"),
        (b"TYPE F", b"TYPE I", "whole numbers|damaged"),
        (b"DATA ", b"DATA zip", "DATA 'zip"),
        (b"DATA ", b"DAT", "have no DATA"),
    ],
)
def test_a_wrong_pcd_header_is_rejected(tmp_path, old, new, message):
    for encoding in ENCODINGS[new == b"TYPE I" :]:
        with pytest.raises(Error, match=message):
            load_cloud(saved(tmp_path / "a.pcd", by_hand(encoding).replace(old, new)))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_pcd_without_a_shape_is_read_by_its_count(tmp_path, encoding):
    content = by_hand(encoding).replace(b"WIDTH 12\nHEIGHT 4", b"WIDTH 0\nHEIGHT 0")
    expected = load_cloud(saved(tmp_path / "a.pcd", by_hand(encoding))).points
    assert np.array_equal(load_cloud(saved(tmp_path / "b.pcd", content)).points, expected)


def samples():
    npy, npz = io.BytesIO(), io.BytesIO()
    np.save(npy, table(t=TIMES))
    np.savez_compressed(npz, points=POINTS, times=TIMES)
    found = {f"{encoding}.pcd": by_hand(encoding) for encoding in ENCODINGS}
    found |= {f"{encoding}.ply": ply(encoding) for encoding in ("ascii", "binary_big_endian")}
    return found | {"a.npy": npy.getvalue(), "a.npz": npz.getvalue()}


@pytest.mark.parametrize("name", samples())
def test_a_truncated_file_is_rejected(tmp_path, name):
    data = samples()[name]
    for size in range(0, len(data) - 110, 37):
        with pytest.raises(Error, match=name):
            load_cloud(saved(tmp_path / name, data[:size]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", samples())
def test_damage_gives_finite_points_or_an_error(tmp_path, name):
    rng, clean, rejected = np.random.default_rng(1), samples()[name], 0
    for _ in range(100):
        data = np.frombuffer(clean, np.uint8).copy()
        data[rng.integers(0, rng.choice([250, len(data)]), 2)] = rng.integers(0, 256, 2)
        try:
            assert np.isfinite(load_cloud(saved(tmp_path / name, data.tobytes())).points).all()
        except Error:
            rejected += 1
    assert rejected > 10


def test_an_absurd_array_is_rejected_from_its_header(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3)}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("points.npy", header.getvalue())
    for path in (saved(tmp_path / "a.npy", header.getvalue()), tmp_path / "a.npz"):
        with pytest.raises(Error, match="the limit is"):
            load_cloud(path)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.pcd", b"", "empty"),
        ("a.pcd", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.pcd", b"<!DOCTYPE html>", "does not start as a .pcd"),
        ("a.pcd.gz", b"\x1f\x8b\x08\0", "is compressed. Unpack it"),
        ("a.laz", b"LASF....", "LAS or LAZ"),
        ("a.txt", b"1 2 3\n", "not a cloud"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, name, data, message):
    with pytest.raises(Error, match=message):
        load_cloud(saved(tmp_path / name, data))


def test_a_folder_is_read_in_natural_order(tmp_path, monkeypatch):
    for number in (10, 2, 1):
        pcd(tmp_path / f"scan_{number}.pcd", POINTS + number)
    saved(tmp_path / "._scan_1.pcd", b"\0\5\26\7")
    assert_same(load_cloud(tmp_path), np.vstack([POINTS + 1, POINTS + 2, POINTS + 10]), None)
    assert_same(load_cloud(tmp_path, every=2), np.vstack([POINTS + 1, POINTS + 10]), None)
    monkeypatch.setattr(scan, "MAX_POINTS", 100)
    with pytest.raises(Error, match=r"over 100 points.*--every"):
        load_cloud(tmp_path)


def test_a_folder_of_several_sensors_is_rejected(shared):
    with pytest.raises(Error, match="several sensors"):
        load_cloud(shared / "rig" / "car", times=False)


@pytest.mark.parametrize("options", [{"every": 0}, {"time_unit": "min"}, {"topic": "/a"}, {"stop_s": np.nan}])
def test_a_wrong_option_is_named(tmp_path, options):
    with pytest.raises(Error, match=f"{next(iter(options))}="):
        load_cloud(pcd(tmp_path / "a.pcd"), **options)


def test_a_missing_package_is_named_with_its_extra(tmp_path, monkeypatch):
    path = saved(tmp_path / "a.pcd", by_hand("binary_compressed"))
    monkeypatch.setitem(sys.modules, "lzf", None)
    with pytest.raises(Error, match=r"pip install .*bitforbit\[rig\]"):
        load_cloud(path)


@pytest.mark.slow
def test_importing_loads_no_optional_package():
    code = "import sys, bitforbit.rig.io; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"lzf", "rosbags", "ruamel", "pypcd4", "trimesh"} & set(loaded.split())
