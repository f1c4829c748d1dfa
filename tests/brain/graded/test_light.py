"""Eyes, and what they see of arrays, files and ready-made stimuli."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.lobes import graded_in, movie, seeing_circuit

from bitforbit import Error, brain
from bitforbit.brain.graded import samples
from bitforbit.brain.graded.light import samples_of

SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def eye():
    """A photoreceptor in each column of a lattice of 21 by 21."""
    u, v = np.indices((21, 21)).reshape(2, -1) - 10
    return brain.Connectome.from_frames(
        {"id": np.arange(u.size), "type": ["R7"] * u.size, "sign": [-1] * u.size, "u": u, "v": v}
    )


def seen(cns, light, duration_ms=10):
    """[frame, column], and the columns' azimuths and elevations."""
    request = brain.Request.checked(light, duration_ms, "malecns", graded=brain.Graded(cns.ids)).on(cns)
    found = samples_of(request.lights[0])
    return found.rows(0, found.frames), *request._network.retina.directions.T


def test_flyvis_columns_lie_where_its_paper_has_them(eye):
    cells, neurons = brain.Eyes(eye, spacing_deg=2).cells, eye.neurons
    assert np.allclose(cells["azimuth_deg"], 2 * 0.866 * neurons["v"], atol=1e-3)
    assert np.allclose(cells["elevation_deg"], -2 * (neurons["u"] + neurons["v"] / 2))


@pytest.mark.parametrize("names", [("p", "q"), ("assignedOlHex2", "assignedOlHex1")])
def test_two_eyes_mirror_each_other_and_a_photoreceptor_follows_its_strongest_target(names):
    neurons = {
        "id": range(8), "type": ["L1"] * 6 + ["R1-R6"] * 2, "sign": [-1] * 8, "side": list("RRRLLLRL"),
        names[0]: [0, 1, 1, 0, 1, 1, None, None], names[1]: [0, 0, 1, 0, 0, 1, None, None],
    }  # fmt: skip
    eyes = brain.Eyes(
        brain.Connectome.from_frames(neurons, {"pre": [6, 6, 6], "post": [0, 1, 7], "weight": [3, 9, 50]})
    )
    assert np.allclose(eyes.cells["azimuth_deg"], [-10, -5.67, -10, 10, 5.67, 10, -5.67], atol=0.01)
    assert eyes.cells["elevation_deg"].tolist() == [-2.5, 0, 2.5, -2.5, 0, 2.5, 0]
    assert repr(eyes) == "<Eyes: 6 columns, 1 of 2 photoreceptors placed>"


@SLOW
def test_codexs_columns_agree_with_the_anatomy_of_t4(shared, flywire):
    """Mi9 lies where a T4 cell's preferred motion comes from, and Mi4 where it goes."""
    eyes = brain.Eyes(flywire, path := shared / "brain" / "column_assignment.csv.gz")
    table = pd.read_csv(path)
    for names in {"p": "hex1", "q": "hex2"}, {"q": "hex1", "p": "hex2"}:  # The wiring tells these apart.
        pd.testing.assert_frame_equal(brain.Eyes(flywire, table.rename(columns=names)).cells, eyes.cells)
    cells = eyes.cells.set_index("id")
    edges = flywire.edges().join(cells, on="pre").join(cells.add_suffix("_post"), on="post")
    assert eyes.columns["side"].value_counts().to_dict() == {"R": 796, "L": 785}
    for side, kind, axis, sign in (
        ("R", "T4a", "azimuth", 1),
        ("L", "T4a", "azimuth", -1),
        ("R", "T4c", "elevation", 1),
    ):
        onto = edges[(edges["type_post"] == kind) & (edges["side"] == side)]
        offsets = (onto[f"{axis}_deg"] - onto[f"{axis}_deg_post"]).groupby(onto["type"], observed=True).mean()
        assert sign * offsets["Mi9"] < -2 and sign * offsets["Mi4"] > 2


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [0], "x": [1], "y": [1]}, "does not say which column.*column_assignment"),
        ({"id": [9999], "p": [1], "q": [1]}, "to no cell of"),
        ({"id": [0, 0], "p": [1, 2], "q": [1, 1]}, "came before with another column"),
        ({"id": [0, 1], "p": [1, None], "q": [1, 1]}, "p is blank"),
        ({"id": [0], "p": [1.5], "q": [1]}, "p is 1.5"),
        ({"id": [0], "p": [1], "q": [1], "hemisphere": ["up"]}, "left or right"),
    ],
)
def test_a_wrong_table_of_columns_is_refused(eye, columns, message):
    with pytest.raises(Error, match=message):
        brain.Eyes(eye, columns)


@SLOW
def test_a_screen_is_upright_and_each_column_averages_its_pixels(eye):
    y, x = (np.indices((200, 400)) + 0.5) / 2
    for ramp, expected in (x, lambda az, el: 100 + az - 10), (y, lambda az, el: 50 - el + 5):
        (frame,), azimuth, elevation = seen(eye, brain.Light(ramp / 200, width_deg=200, centre_deg=(10, 5)))
        inside, outside = abs(elevation - 5) < 47, abs(elevation - 5) > 53
        assert np.allclose(200 * frame[inside], expected(azimuth, elevation)[inside], atol=0.26)
        assert outside.any() and (frame[outside] == 0.5).all()
    assert (seen(eye, brain.Light(np.ones((3, 50))))[0] == 1).all()
    assert np.allclose(seen(eye, brain.Light(np.indices((600, 600)).sum(axis=0) % 2.0))[0], 0.5, atol=0.01)


@SLOW
def test_images_in_every_form_look_alike(eye, tmp_path):
    image = (255 * movie(1)[0]).astype(np.uint8)
    turned, upright = Image.fromarray(np.rot90(image)), Image.Exif()
    upright[0x0112] = 6
    turned.save(tmp_path / "turned.png", exif=upright)
    Image.fromarray(image).convert("P").save(tmp_path / "palette.PNG")
    Image.fromarray(image.astype(np.uint16) * 257).save(tmp_path / "deep.tif")
    np.save(tmp_path / "array.npy", image)
    for form in *tmp_path.iterdir(), image / 255, np.dstack([image] * 3), image.astype(np.uint16) * 257:
        assert np.allclose(seen(eye, brain.Light(form))[0], seen(eye, brain.Light(image))[0], atol=1e-6), form
    assert (seen(eye, brain.Light(np.zeros((5, 5, 4), np.uint8)))[0] == 0.5).all()


@SLOW
def test_a_video_plays_at_its_own_pace(eye, tmp_path):
    av = pytest.importorskip("av")
    frames = (255 * movie(4)).astype(np.uint8)
    with av.open(tmp_path / "clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", 50, width=11, height=9, pix_fmt="gray")
        for time, frame in zip([0, 1, 2, 5], frames, strict=True):  # Two frames were dropped.
            picture = av.VideoFrame.from_ndarray(frame, "gray")
            picture.pts = time
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    expected = seen(eye, brain.Light(frames[[0, 1, 2, 2, 2, 3]], 50), 120)[0]
    assert np.allclose(seen(eye, brain.Light(tmp_path / "clip.mkv"), 120)[0], expected, atol=1e-6)
    with pytest.raises(Error, match="6 frames, which last 120 ms"):
        seen(eye, brain.Light(tmp_path / "clip.mkv"), 121)
    for name in "cut.mp4", "cut.png":
        (tmp_path / name).write_bytes(b"no picture")
        with pytest.raises(Error, match="intact image or video"):
            brain.Light(tmp_path / name)


@SLOW
def test_a_gif_keeps_every_frames_time_unless_fps_replaces_it(eye, tmp_path):
    pytest.importorskip("av")
    first, *others = (Image.new("L", (8, 8), value) for value in (0, 51, 102))
    first.save(path := tmp_path / "clip.gif", save_all=True, append_images=others, duration=[50, 200, 500])
    light = brain.Light(path)
    shown = seen(eye, light, 750)[0][:, 0]
    assert np.allclose(
        shown, np.repeat([0, 0.2, 0.4], np.rint(np.array([0.05, 0.2, 0.5]) * light.fps).astype(int))
    )
    assert np.allclose(seen(eye, brain.Light(path, fps=10), 300)[0][:, 0], [0, 0.2, 0.4])


@SLOW
def test_a_video_keeps_its_transparency_and_its_sixteen_bits(eye, tmp_path):
    av = pytest.importorskip("av")
    Image.new("RGBA", (8, 8)).save(tmp_path / "clear.gif", duration=1000)
    assert (seen(eye, brain.Light(tmp_path / "clear.gif"), 2000)[0] == 0.5).all()
    frames = np.full((2, 16, 16), [[[1100]], [[1140]]], np.uint16)  # the same in 8 bits
    with av.open(tmp_path / "deep.mkv", "w") as container:
        stream = container.add_stream("ffv1", 50, width=16, height=16, pix_fmt="gray16le")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray16le")))
        container.mux(stream.encode())
    assert np.allclose(65535 * seen(eye, brain.Light(tmp_path / "deep.mkv"), 40)[0].T, [1100, 1140], atol=8)


def encode(path, frames, codec, pix_fmt, prepare=lambda stream: None, **options):
    """At 50 frames a second."""
    av = pytest.importorskip("av")
    with av.open(path, "w") as container:
        height, width = frames.shape[1:3]
        stream = container.add_stream(codec, 50, options, width=width, height=height, pix_fmt=pix_fmt)
        prepare(stream)
        for frame in frames:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(frame, "gray" if frame.ndim == 2 else "rgba"))
            )
        container.mux(stream.encode())
    return path


FADE = np.broadcast_to(np.arange(0, 240, 20, np.uint8)[:, None, None], (12, 16, 16)).copy()
REORDERED = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:qp=5"}


@SLOW
@pytest.mark.parametrize("name", ["clip.avi", "clip.asf", "clip.mp4"])
def test_frames_that_are_stored_out_of_order_are_shown_on_time(eye, tmp_path, name):
    light = brain.Light(encode(tmp_path / name, FADE, "libx264", "yuv420p", **REORDERED))
    assert light.fps == 50
    assert np.allclose(255 * seen(eye, light, 240)[0][:, 0], FADE[:, 0, 0], atol=2)


@SLOW
def test_a_video_whose_times_go_back_needs_fps(eye, tmp_path):
    av = pytest.importorskip("av")
    clip = encode(tmp_path / "clip.avi", FADE, "libx264", "yuv420p", **REORDERED)
    with av.open(clip) as source, av.open(path := tmp_path / "copied.nut", "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    with pytest.raises(Error, match=r"out of order\. Give fps"):
        seen(eye, brain.Light(path), 200)
    assert np.allclose(255 * seen(eye, brain.Light(path, 50), 240)[0][:, 0], FADE[:, 0, 0], atol=2)


@SLOW
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_video_is_stretched_turned_and_mirrored_as_it_asks(eye, tmp_path, degrees, is_mirrored):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    frames = (255 * movie(2)).astype(np.uint8)
    path = encode(tmp_path / "clip.mov", frames, "png", "gray", prepare)
    shown = np.rot90(frames.repeat(2, axis=2), degrees // 90, (1, 2))[:, :, :: -1 if is_mirrored else 1]
    expected = seen(eye, brain.Light(shown, 50), 40)[0]
    assert np.allclose(seen(eye, brain.Light(path), 40)[0], expected, atol=1e-6)


@SLOW
def test_what_is_transparent_is_grey_in_webm_and_in_a_deep_png(eye, tmp_path):
    Image.new("I;16", (8, 8), 7).save(tmp_path / "clear.png", transparency=7)
    encode(tmp_path / "clear.webm", np.zeros((2, 16, 16, 4), np.uint8), "libvpx-vp9", "yuva420p")
    for path in tmp_path.iterdir():
        assert np.allclose(seen(eye, brain.Light(path), 40)[0], 0.5, atol=0.005), path


@SLOW
def test_pillows_images_look_as_their_files_do(eye):
    values = (255 * movie(1)[0]).astype(np.uint8)
    indexed = Image.fromarray(255 - values).convert("P")
    indexed.putpalette(np.arange(255, -1, -1, dtype=np.int16).astype(np.uint8).repeat(3).tobytes())
    expected = seen(eye, brain.Light(values))[0]
    for image in indexed, *(Image.fromarray(values).convert(mode) for mode in ("CMYK", "LA", "L")):
        for light in brain.Light(image), brain.Light([image, image], 50):
            assert np.allclose(seen(eye, light)[0], expected, atol=1e-6), image.mode


@SLOW
def test_a_deep_tiff_says_what_is_white(eye, tmp_path):
    Image.new("I;16", (8, 8), 13107).save(tmp_path / "negative.tif", tiffinfo={262: 0})  # 0 is white.
    assert np.allclose(seen(eye, brain.Light(tmp_path / "negative.tif"))[0], 0.8)
    Image.new("I", (8, 8), 255).save(tmp_path / "wide.tif")
    with pytest.raises(Error, match="white is in doubt"):
        brain.Light(tmp_path / "wide.tif")


@SLOW
def test_an_image_on_another_scale_is_refused(eye, tmp_path):
    with pytest.raises(Error, match=r"sees 128 .* Divide the movie by its white"):
        seen(eye, brain.Light(np.full((8, 8, 3), 128, np.uint8).mean(axis=2)))
    Image.fromarray(np.array([[-5, 70000]], np.int32)).save(tmp_path / "raw.tif")
    with pytest.raises(Error, match="from -5 to 70,000"):
        brain.Light(tmp_path / "raw.tif")


@SLOW
def test_an_azimuth_goes_round(eye):
    for make in brain.Light.looming, lambda centre: brain.Light(movie(1)[0], width_deg=40, centre_deg=centre):
        left, around = (seen(eye, make((azimuth, 0)))[0] for azimuth in (-30, 330))
        assert left.std() > 0 and np.allclose(left, around, atol=1e-6)


def test_a_part_of_a_connectome_looks_where_it_did_in_the_whole(eye):
    table = eye.neurons[["id", "u", "v"]].assign(hemisphere="right")
    part = brain.Connectome.from_frames(eye.neurons.query("u > 3 and v > 5")[["id", "type", "sign"]])
    directions = ["azimuth_deg", "elevation_deg"]
    whole, own = (brain.Eyes(cns, table).cells.set_index("id")[directions] for cns in (eye, part))
    pd.testing.assert_frame_equal(own, whole.loc[own.index])


def test_the_ready_made_stimuli_follow_their_formulas(eye):
    ms = np.arange(0, 400, 5)[:, None]
    light, azimuth, elevation = seen(eye, brain.Light.grating(30, 80, 0.9, period_deg=40), 400)
    along = azimuth * np.cos(np.pi / 6) + elevation / 2
    assert np.allclose(light, 0.5 + 0.4 * np.sin(2 * np.pi * (along - 0.08 * ms) / 40), atol=1e-6)

    def is_shape(light, depth, intensity):
        return (
            (light[depth > 2.5] == intensity).all()
            and (light[depth < -2.5] == 0.5).all()
            and light.std() > 0.05
        )

    assert is_shape(seen(eye, brain.Light.edge(30, 80, from_deg=-20), 400)[0], 0.08 * ms - 20 - along, 1)
    distance = np.hypot(azimuth - 10, elevation + 5)
    assert is_shape(
        seen(eye, brain.Light.flash(0, radius_deg=20, centre_deg=(10, -5)))[0], 20 - distance[None], 0
    )
    looming, receding = (
        seen(eye, brain.Light.looming((10, -5), from_deg=a, to_deg=b, approach_ms=300), 400)[0]
        for a, b in ((10, 80), (80, 10))
    )
    away = np.interp(ms, [0, 300], 1 / np.tan(np.radians([5, 40])))
    assert is_shape(looming, np.degrees(np.arctan(1 / away)) - distance, 0)
    assert np.allclose(looming[:61], receding[60::-1], atol=1e-6)


@SLOW
def test_a_long_movie_stays_on_disk(monkeypatch):
    monkeypatch.setattr(samples, "MEMORY_BYTES", 1000)
    cns, peaks = seeing_circuit(0, 60), []
    options = {"graded": graded_in(cns), "device": "cpu", "record": "counts", "final_state": True}
    for frames in 1000, 1000, 20_000:
        light = brain.Light(np.broadcast_to(movie(1), (frames, 9, 11)), 2000)
        tracemalloc.start()
        run = brain.simulate(cns, light, frames / 2, **options)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 300_000  # What the columns saw is 2 MB.
    still = brain.simulate(cns, brain.Light(movie(1)[0]), 10_000, **options)
    pd.testing.assert_frame_equal(run.final_state, still.final_state, check_exact=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: brain.Light(np.zeros(5)), r"shape \(5,\)"),
        (lambda: brain.Light(np.zeros((2, 3, 9, 9)), 10), r"shape \(2, 3, 9, 9\)"),
        (lambda: brain.Light(np.zeros((0, 9, 9)), 10), r"shape \(0, 9, 9\)"),
        (lambda: brain.Light(np.zeros((30, 40, 3)), 10), "like one colour image"),
        (lambda: brain.Light(np.zeros((30, 40)), 10), "one image, but fps.*by_column"),
        (lambda: brain.Light(movie()), "Give fps"),
        (lambda: brain.Light(movie(), 0), "fps is 0"),
        (lambda: brain.Light(np.zeros((4, 4), int)), "white is in doubt"),
        (lambda: brain.Light(movie(), 400), "12 frames, which last 30 ms, and 16 are needed.*stop_ms=30"),
        (lambda: brain.Light(movie(), 10, 40), "starts after the trial"),
        (lambda: brain.Light.flash(start_ms=5, stop_ms=1), "stops before it starts"),
        (lambda: brain.Light.by_column(np.zeros(7)), "7 values a frame.*441 columns"),
        (lambda: brain.Light.by_column(np.full((9, 441), np.nan), 100), "Frame 0.*nan"),
        (lambda: brain.Light.looming(60), "an azimuth and an elevation"),
        (lambda: brain.Light("absent.png"), "absent.png"),
    ],
)
def test_a_wrong_light_is_refused(eye, make, message):
    with pytest.raises(Error, match=message):
        seen(eye, make(), 40)
