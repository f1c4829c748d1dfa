"""The choice of transmitters, in tables and in stored connectomes of any age. The rows are synthetic."""

import json
from dataclasses import replace

import pytest

from bitforbit import Error, brain
from bitforbit.brain.connectome.io import native
from bitforbit.brain.connectome.load import reopen
from bitforbit.brain.connectome.provenance import Source
from bitforbit.cli.main import main

BEST, LABELLED = [1, -1, -1, -1, 0], [1, 0, 1, 0, 0]


@pytest.fixture
def codex(write):
    return write(
        neurons="root_id,nt_type,gaba_avg,ach_avg 1,ACH,0.6,0.4 2,,0.4,0.3 3,ACH,0,0.9 4,,0,0 5,,0,0",
        classification="root_id,super_class,sub_class 1,a, 3,b,photo_receptor 4,b,photo_receptor",
        consolidated_cell_types="root_id,primary_type 1,a",
        connections="pre_root_id,post_root_id,neuropil,syn_count 1,2,GNG,5 2,3,GNG,6",
    )


def as_released(cns, folder):
    """Stores it as the first release did, which recorded no choice."""
    annotations = cns._annotations.drop_columns(["transmitter_source"])
    source = replace(cns.source, reader_version=1)
    fields = {
        name: value for name, value in source.to_dict().items() if name not in ("transmitters", "model")
    }
    return native.write(
        folder, cns._wiring, annotations, cns.name, Source.from_dict(fields), cns.digest, False
    )


def test_the_best_evidence_decides_and_says_what_it_was(codex):
    best, labelled = brain.load(codex), brain.load(codex, transmitters="labelled")
    assert (best.signs.tolist(), best.transmitters) == (BEST, "best")
    assert (labelled.signs.tolist(), labelled.transmitters) == (LABELLED, "labelled")
    sources = best.neurons["transmitter_source"].fillna("").tolist()
    assert sources == ["labelled", "score", "photoreceptor", "photoreceptor", ""]
    assert best.neurons["labelled_transmitter"].equals(labelled.neurons["transmitter"])
    with pytest.raises(Error, match='Give "best" or "labelled"'):
        brain.load(codex, transmitters="predicted")


def test_a_photoreceptor_is_known_by_its_type_too(codex, write):
    write(consolidated_cell_types="root_id,primary_type\n1,R1-6\n2,R70\n5,ocellar retinula cell\n")
    sources = brain.load(codex).neurons["transmitter_source"]
    assert (sources == "photoreceptor").tolist() == [True, False, True, True, True]


@pytest.mark.parametrize("column", ["known_nt", "Verified NT type", "neurotransmitter_verified"])
@pytest.mark.parametrize(
    ("predicted", "verified", "expected"),
    [
        ("dopamine", "acetylcholine", "acetylcholine"),
        ("acetylcholine", "HIST", "histamine"),
        (None, "gaba", "gaba"),
        ("gaba", "sNPF; serotonin, glutamate", "glutamate"),
        ("gaba", "acetylcholine,gaba", "gaba"),
        ("dopamine", "nitric_oxide", "dopamine"),
        ("gaba", "acetylcholine-negative", "gaba"),
    ],
)
def test_a_verified_transmitter_wins(column, predicted, verified, expected):
    neurons = {"root_id": [1], "top_nt": [predicted], column: [verified]}
    assert brain.Connectome.from_frames(neurons).neurons["transmitter"].tolist() == [expected]


def test_scores_count_with_decimal_commas_and_ties_ignore_the_order_of_columns(write):
    write(edges="pre,post,weight 1,2,3")
    for header in "gaba_avg;ach_avg", "ach_avg;gaba_avg":
        assert brain.load(write(neurons=f"id;nt_type;{header} 1;;0,4;0,4 2;unk;0,1;0,9")).signs.tolist() == [
            -1,
            0,
        ]


def test_a_sign_that_was_given_stays():
    neurons = {"id": [1, 2], "sign": [0, 1], "gaba_avg": [0.9, 0.9]}
    assert brain.Connectome.from_frames(neurons).signs.tolist() == [0, 1]


def test_malecns_keeps_its_published_rule(write):
    folder = write(
        body_annotations="bodyId,superclass,subclass 1,a,photoreceptor 2,a,",
        body_neurotransmitters="body,consensus_nt,known_nt,gaba_score 1,acetylcholine,gaba,0 2,,,0.9",
        connectome_weights="body_pre,body_post,weight 1,2,3 1,7,1 8,2,1 8,9,1",
    )
    cns = brain.load(folder)
    assert (cns.signs.tolist(), cns.model, cns.source.dropped_edges) == ([1, 0], "malecns", 3)


@pytest.mark.parametrize("stored_as", ["best", "labelled", "released"])
def test_a_stored_connectome_opens_as_stored_and_serves_both_choices(codex, stored_as):
    originals = {choice: brain.load(codex, transmitters=choice) for choice in ("best", "labelled")}
    original = originals.get(stored_as, originals["labelled"])
    folder = (as_released if stored_as == "released" else brain.Connectome.save)(original, codex / "stored")
    opened = brain.load(folder)
    assert (opened.digest, opened.transmitters, opened.model) == (
        original.digest,
        original.transmitters,
        "shiu",
    )
    assert any("--transmitters best" in note for note in opened.source.notes) == (stored_as == "released")
    for choice, expected in originals.items():
        cns = brain.load(folder, transmitters=choice)
        again = brain.load(cns.save(codex / choice))
        assert cns.digest == reopen(cns.source).digest == again.digest == expected.digest
        assert again.transmitters == choice and again.neurons["transmitter"].equals(
            expected.neurons["transmitter"]
        )


def test_an_earlier_fetch_gives_the_best_signs_by_name_and_its_runs_their_own(codex, monkeypatch):
    monkeypatch.setenv("BITFORBIT_DATA", str(codex / "data"))
    folder = as_released(brain.load(codex, transmitters="labelled"), codex / "data" / "flywire-783")
    assert brain.load("flywire-783").signs.tolist() == BEST
    assert reopen(brain.load(folder).source).signs.tolist() == LABELLED


def test_a_record_without_a_choice_reopens_its_tables_as_labelled(codex):
    fields = brain.load(codex).source.to_dict()
    del fields["transmitters"], fields["model"], fields["reader_version"]
    assert reopen(Source.from_dict(fields)).signs.tolist() == LABELLED


def test_a_derived_connectome_keeps_its_model_and_names_no_folder(codex):
    cns = brain.load(codex)
    derived = brain.load(cns.derived(cns._wiring, "edited").save(codex / "stored"))
    assert (derived.model, derived.source.notes) == ("shiu", (f"Made from {codex.name}.",))


def test_the_commands_have_the_choice(codex, capsys):
    assert main(["brain", "import", str(codex), str(codex / "stored"), "--transmitters", "labelled"]) == 0
    capsys.readouterr()
    for options, mute in [([], 3), (["--transmitters", "best"], 1), (["--signs", "-1"], 0)]:
        assert main(["brain", "info", str(codex / "stored"), "--json", *options]) == 0
        assert json.loads(capsys.readouterr().out)["mute_cells"] == mute


@pytest.mark.slow
def test_flywire_under_the_best_evidence(flywire):
    labelled, best = flywire.neurons, brain.load(flywire.source.path).neurons
    scores = labelled.filter(like="_avg").rename(columns=lambda name: name.removesuffix("_avg"))
    scored = labelled["transmitter"].isna() & (scores.max(axis=1) > 0)
    photoreceptors = labelled["subclass"].isin(["photo_receptor", "ocellar"]) | labelled["type"].isin(
        ["R1-6", "R7", "R8"]
    )
    expected = labelled["sign"].mask(scored, 1 - 2 * scores.idxmax(axis=1).isin(["gaba", "glut"]))
    assert (scored.sum(), (photoreceptors & (labelled["sign"] == 1)).sum()) == (9_752, 3_940)
    assert best["sign"].tolist() == expected.mask(photoreceptors, -1).tolist()
