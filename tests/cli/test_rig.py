"""`bitforbit rig`, on a synthetic drive and on the real car."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.rig_files import ROBOT, SWEEP_S, UNIX_S, bag, drive, pcd, rows, table

from bitforbit import rig
from bitforbit.studies.rig import scenes

TOPICS = "--source-topic /top --target-topic /side --trajectory-topic /odom"
GUESS = "0.55,-0.35,-0.3,2,13,34,deg"
BODY = scenes.transform((0, 0, 90), (1, 0, 1.5))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """The planted scene in a bag, with the odometry of a body that carries the source."""
    scene, path = scenes.planted(20_000), tmp_path_factory.mktemp("rig") / "drive.bag"
    with bag(path, "ros1") as out:
        for name, cloud in (("top", scene.source), ("side", scene.target)):
            sweeps = np.floor(cloud.times * 8) / 8
            for start in np.unique(sweeps):
                in_sweep = sweeps == start
                points = table(cloud.points[in_sweep], t=((cloud.times[in_sweep] - start) * 1e9).astype("u4"))
                out.write(f"/{name}", UNIX_S + start, out.cloud(UNIX_S + start, points, name))
        for time, pose in zip(scene.trajectory.times, scene.trajectory.poses, strict=True):
            out.write("/odom", UNIX_S + time, out.pose("Odometry", UNIX_S + time, pose @ np.linalg.inv(BODY)))
    return path


@pytest.fixture
def car(bitforbit, shared):
    shutil.copytree(shared / "rig" / "car", "car")
    return "rig calibrate car/top.pcd car/left.pcd --guess car/initial_extrinsic.txt"


@pytest.mark.slow
def test_a_bag_gives_the_planted_mount_and_offset(bitforbit, recording):
    line = f"rig calibrate {recording} {recording} {TOPICS} --mount 1,0,1.5,0,0,90,deg --guess {GUESS}"
    done = bitforbit(f"{line} --out out --json")
    assert done.status == 0, done.err
    degrees, metres = scenes.errors(np.array(done.json["T_source_target"]), scenes.MOUNT)
    assert degrees < 0.1 and metres < 0.01
    assert done.json["offset_s"] == pytest.approx(0.025, abs=1e-3)
    assert (done.json["source_frame"], done.json["target_frame"]) == ("top", "side")
    assert done.json["inputs"]["target"]["time_unit"] == "ns"
    assert "drive.bag /top (ROS 1 bag of PointCloud2" in Path(done.json["report"]).read_text()
    assert not any(str(recording.parent) in file.read_text() for file in Path("out").iterdir())
    for saved in ("out", "out/calibration.json", "out/calibration.yaml"):
        assert rig.load_transform(saved).tolist() == done.json["T_source_target"]
    assert "--overwrite" in bitforbit(f"{line} --out out").err


@pytest.mark.slow
def test_the_real_car_gives_what_python_gives_and_says_its_direction(bitforbit, car):
    done = bitforbit(f"{car} --guess-entry 1 --source-frame top --target-frame left --out out")
    assert done.status == 0, done.err
    guess = rig.load_transform("car/initial_extrinsic.txt", entry=1)
    assert rig.calibrate("car/top.pcd", "car/left.pcd", initial=guess).digest in done.out
    assert "from the target's frame, left, into the source's frame, top" in done.out
    printed = {words[0]: words[1:] for line in done.out.splitlines() if (words := line.split())}
    assert float(printed["pitch"][0]) == pytest.approx(45.08, abs=0.5)
    assert "RMS;" in printed["held-out"]
    assert "offset" not in printed


@pytest.mark.slow
def test_an_unconverged_result_is_saved_with_warnings_and_status_1(bitforbit, monkeypatch):
    floor, calibrate = scenes.planted(20_000, at_rest=True, world="floor"), rig.calibrate
    np.save("a.npy", floor.source.points)
    np.save("b.npy", floor.target.points)

    def unconverged(*arguments, **options):
        return dataclasses.replace(calibrate(*arguments, **options), converged=False, doubt="It wandered.")

    monkeypatch.setattr(rig, "calibrate", unconverged)
    done = bitforbit(f"rig calibrate a.npy b.npy --guess {GUESS} --out out")
    assert done.status == 1
    assert "It wandered." in done.err and "UNOBSERVABLE: x, y, yaw" in done.err
    assert done.out.count("not converged") == 3 and "unobservable" not in done.out
    assert not rig.load("out").converged


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("unix.pcd sweep.pcd --trajectory poses.txt", "--target-scan-time-s"),
        ("none.pcd unix.pcd --trajectory poses.txt", "--source-scan-time-s"),
        ("unix.pcd sweep.pcd --trajectory poses.txt --target-scan-time-s 5", "share no time"),
        ("unix.pcd unix.pcd --trajectory dates.txt", "8.0 hours apart: give the zone"),
        ("unix.pcd unix.pcd --trajectory poses.txt --trajectory-time-unit h", "--trajectory-time-unit"),
        ("unix.pcd unix.pcd --mount 0,0,0,0,0,0", "--mount (the loader's mount= in Python) does not apply"),
        ("unix.pcd unix.pcd --source-time-unit s", "no --trajectory"),
        ("unix.pcd unix.pcd --guess 0,0,0,0,0,90", "deg or rad"),
        ("unix.pcd unix.pcd --guess two.txt", "Choose with --guess-entry"),
        ("unix.pcd unix.pcd --trajectory poses.txt --mount two.txt", "Choose with --mount-entry"),
        ("unix.pcd unix.pcd --guess-inverse", "no guess"),
        ("unix.pcd missing.pcd", "missing.pcd does not exist"),
        ("missing.pcd missing.pcd --device abacus", "abacus"),
    ],
)
def test_an_error_names_the_flag_of_its_own_input(bitforbit, line, message):
    times, poses = drive()
    for name, more in {"unix": {"t": UNIX_S + SWEEP_S}, "sweep": {"t": SWEEP_S}, "none": {}}.items():
        pcd(Path(f"{name}.pcd"), **more)
    rows(Path("poses.txt"), times, poses.reshape(-1, 16))
    still = "1 0 0 0 0 1 0 0 0 0 1 0"
    Path("dates.txt").write_text(f"2023-11-15-06-13-20-000 {still}\n2023-11-15-06-13-21-000 {still}\n")
    Path("two.txt").write_text(f"left: {still}\nright: {still}\n")
    done = bitforbit(f"rig calibrate {line} --out out")
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert not Path("out").exists()


@pytest.mark.slow
def test_the_report_names_files_without_their_folders(bitforbit, tmp_path):
    scene, folder = scenes.planted(10_000), tmp_path / "private"
    folder.mkdir()
    for name, cloud in (("top", scene.source), ("side", scene.target)):
        np.savez(folder / name, points=cloud.points, time_s=UNIX_S + cloud.times)
    rows(folder / "poses.txt", UNIX_S + scene.trajectory.times, scene.trajectory.poses.reshape(-1, 16))
    (folder / "poses.txt").write_text((folder / "poses.txt").read_text().strip())  # This earns a note.
    np.savetxt(folder / "guess.txt", scene.guess())
    np.savetxt(folder / "mount.txt", np.eye(4))
    inputs = "@top.npz @side.npz --trajectory @poses.txt --guess @guess.txt --mount @mount.txt"
    done = bitforbit(f"rig calibrate {inputs.replace('@', f'{folder}/')} --out out")
    assert done.status == 0, done.err
    report = Path("out/report.html").read_text()
    assert all(text in report for text in ("top.npz", "guess.txt", "mount.txt", "poses.txt, line"))
    assert not any("private" in file.read_text() for file in Path("out").iterdir())


def test_a_body_s_odometry_without_a_mount_is_remarked_on(bitforbit, recording):
    done = bitforbit(f"rig calibrate {recording} {recording} {TOPICS} --voxel-m 0")
    assert "frame base" in done.err and "give --mount" in done.err


def test_info_lists_a_bag_and_explains_a_topic(bitforbit, recording):
    assert "/odom nav_msgs/msg/Odometry 1,101 trajectory" in " ".join(
        bitforbit(f"rig info {recording}").out.split()
    )
    found = bitforbit(f"rig info {recording} --topic /top --json").json
    assert (found["points"], found["time_field"], found["time_base"]) == (20_000, "t", "scan")
    assert "xyzw, because" in bitforbit(f"rig info {recording} --topic /odom").out
    assert "--entry" in bitforbit(f"rig info {recording} --topic /top --entry 1").err


def test_info_describes_a_cloud_whose_times_are_ambiguous(bitforbit):
    pcd(Path("a.pcd"), time=1000 * SWEEP_S)
    done = bitforbit("rig info a.pcd")
    assert done.status == 0
    assert "Give s or ms with --time-unit" in done.out
    assert "5.000000 to 5.091797 s" in bitforbit("rig info a.pcd --time-unit ms --scan-time-s 5").out


def test_info_prints_utm_in_full(bitforbit, shared):
    shutil.copy(shared / "rig" / "ins" / "top_center_lidar-utm.txt", "utm.txt")
    assert "11724271.102 to 11724303.870 m" in bitforbit("rig info utm.txt").out


def test_help_loads_nothing_heavy():
    code = (
        "import sys\nfrom bitforbit.cli.main import main\n"
        "assert not any(main(['rig', *more]) for more in ([], ['info', '-h'], ['calibrate', '-h']))\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--source-topic" in done.stdout
    assert not {"numba", "rosbags", "matplotlib", "bitforbit.rig"} & set(done.stderr.split())


@pytest.fixture
def van(bitforbit):
    """A parked scene whose sensors sit near where robot.urdf puts them."""
    Path("robot.urdf").write_text(ROBOT)
    Path("yard").mkdir()
    tree, mounts = rig.load_tree("robot.urdf"), {}
    for seed, name in enumerate(("left", "right")):
        mounts[name] = scenes.transform((1, 2, 3), (0.05, 0, 0)) @ tree.between("top", name)
        scene = scenes.planted(8_000, seed, at_rest=True, mount=mounts[name])
        np.save(f"yard/{name}-2022-02-15-17-36-04.npy", scene.target.points)
    np.save("yard/top.npy", scene.source.points)
    return mounts


@pytest.mark.slow
def test_a_urdf_gives_the_guess_and_is_patched(bitforbit, van):
    line = "rig calibrate yard/top.npy yard/left-2022-02-15-17-36-04.npy --tree robot.urdf --out out"
    assert "Give --source-frame and --target-frame" in bitforbit(line).err
    done = bitforbit(f"{line} --target-frame left --relative-to base_link")  # top.npy names its frame.
    assert done.status == 0 and "in base_link" in done.out, done.err
    patched = rig.load_tree("out/robot.urdf")
    np.testing.assert_allclose(patched.between("top", "left"), van["left"], atol=0.003)
    np.testing.assert_allclose(
        rig.load_transform("out/ros1.launch"), patched.between("base_link", "left"), atol=1e-9
    )


def test_a_whole_rig_in_one_command(bitforbit, van):
    done = bitforbit("rig calibrate-all yard --reference top --tree robot.urdf --out out")
    assert done.status == 0 and "error (mm)" in done.out, done.err
    np.testing.assert_allclose(
        rig.load_transform("out/robot.urdf", entry="top:right"), van["right"], atol=0.003
    )
    assert len(rig.load_cloud("out/merged-0.ply")) == 24_000
    assert "clouds of 0 sensors" in bitforbit("rig calibrate-all robot.urdf").err


@pytest.mark.slow
def test_conventions_reach_the_guess_and_a_tree_gives_the_mount(bitforbit, recording):
    Path("frames.txt").write_text("1 0 1.5 1.5707963 0 0 base top\n0 0 0 0 0 0 base side\n")
    guess = GUESS.removesuffix(",deg")
    line = f"rig calibrate {recording} {recording} {TOPICS} --guess {guess} --angle-unit deg"
    for number, option in enumerate(("--mount", "--tree")):
        done = bitforbit(f"{line} {option} frames.txt --out out{number} --json")
        assert done.status == 0 and done.json["warnings"] == [], done.err
        assert scenes.errors(np.array(done.json["T_source_target"]), scenes.MOUNT)[1] < 0.01


@pytest.mark.slow
def test_odometry_is_saved_and_gives_the_same_bits_again(bitforbit):
    pytest.importorskip("kiss_icp")
    scene = scenes.planted(60_000, trajectory=scenes.sampled(scenes.weaving, 3.0))
    for name, cloud in (("top", scene.source), ("side", scene.target)):
        np.savez(name, points=cloud.points, time_s=UNIX_S + cloud.times)
    line = f"rig calibrate top.npz side.npz --guess {GUESS} --threads 1 --json"
    first = bitforbit(f"{line} --odometry --out first")
    assert first.status == 0, first.err
    degrees, metres = scenes.errors(np.array(first.json["T_source_target"]), scenes.MOUNT)
    assert degrees < 0.2 and metres < 0.03 and first.json["offset_s"] == pytest.approx(0.025, abs=0.005)
    assert (
        bitforbit(f"{line} --trajectory first/trajectory.txt --out again").json["digest"]
        == first.json["digest"]
    )
