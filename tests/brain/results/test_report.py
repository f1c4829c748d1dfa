import pytest

from bitforbit import brain, report
from bitforbit.brain._simulate import run_request
from bitforbit.brain.results import report as run_report
from bitforbit.core.progress import quiet

pytestmark = pytest.mark.filterwarnings("error")


def blocks(page, kind):
    return [block for section in page.sections for block in section.blocks if isinstance(block, kind)]


def test_the_page_is_saved_with_totals_digests_and_pictures(run, tmp_path):
    html = (run.save(tmp_path / "run") / "report.html").read_text()
    assert all(text in html for text in [f"<dd>{run.n_spikes:,}</dd>", *run.digests.values(), "Raster of"])
    assert html.count("data:image/png") == 4


def test_a_notebook_shows_a_run_without_simulating_it_again(simulate, monkeypatch):
    run = simulate()
    with monkeypatch.context() as patch:
        patch.setattr("bitforbit.brain.results.run.execute", None)
        html = run._repr_html_()
    assert all(text in html for text in [f"<dd>{run.n_spikes:,}</dd>", "see run.ignited", "<td>sensory</td>"])
    assert f"ignited trials</dt><dd>{run.ignited.sum()}</dd>" in run._repr_html_()


@pytest.mark.slow
def test_a_brain_with_positions_is_drawn(simulate, cns):
    somata = {"id": cns.ids, "soma_x": range(40), "soma_y": [1, 9] * 20, "soma_z": [3] * 40}
    page = run_report.page(simulate(cns.annotate(somata)), {}, quiet)
    assert sum("at its position" in picture.caption for picture in blocks(page, report.Picture)) == 1


@pytest.mark.slow
def test_a_stored_request_that_ends_in_nan_has_a_page(cns):
    stimulus, parameters = brain.Poisson(cns.ids[:8], 200), {"tau_synapse_ms": 0.001}
    request = brain.Request.checked(stimulus, 40, "malecns", parameters, traces=cns.ids[:20], stored=True)
    page = run_report.page(run_request(cns, request, device="reference"), {}, quiet)
    assert len(blocks(page, report.Picture)) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "pictures", "text"),
    [
        ({"stimuli": []}, 0, "No cell fired."),
        ({"record": "counts"}, 1, "This run recorded counts only, so it has no raster."),
        ({"record": [], "traces": []}, 1, "None of the recorded cells fired."),
        ({"stimuli": brain.Events([720575940600000001], [0]), "duration_ms": 0.1}, 3, None),
        ({"stimuli": [brain.Poisson([], []), brain.Events([], []), brain.Silence([])]}, 0, None),
        ({"stimuli": brain.Current([720575940600000001], 50), "model": "lif"}, 3, None),
        ({"trials": 300, "duration_ms": 1, "device": "cpu"}, 3, None),
    ],
)
def test_odd_runs_have_a_page(simulate, options, pictures, text):
    page = run_report.page(simulate(**options), {}, quiet)
    assert len(blocks(page, report.Picture)) == pictures
    assert text is None or report.Text(text) in blocks(page, report.Text)


def test_a_connectome_without_annotations_has_a_page(simulate, frames):
    cns = brain.Connectome.from_frames(frames[0][["id"]].assign(sign=1), frames[1])
    run = simulate(cns)
    assert blocks(run_report.page(run, {}, quiet), report.Table)[0].rows[0][:4] == (
        "(blank)",
        40,
        run.n_active,
        run.n_spikes,
    )


def test_hostile_names_stay_text(simulate, frames):
    names = [
        "<script>alert(1)</script>",
        r"$\frac{$",
        "_hidden",
        "x" * 5000,
        "神経\n\u202e",
        "{{ 7*7 }}",
        "a",
        "b",
    ] * 5
    neurons = frames[0].assign(type=names, superclass=names)
    cns = brain.Connectome.from_frames(neurons, frames[1], name=names[0])
    html = run_report.page(simulate(cns, traces=cns.ids[:6]), {names[0]: names[0]}, quiet).html().decode()
    for display in cns._repr_html_(), simulate(cns)._repr_html_():
        assert "<script" not in display and "&lt;script&gt;" in display and "tex2jax_ignore" in display
    assert "<script" not in html and "\u202e" not in html and "x" * 100 not in html
    assert all(text in html for text in ["&lt;script&gt;alert(1)", "{{ 7*7 }}", "神経"])
