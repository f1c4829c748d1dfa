from pathlib import Path

from bitforbit import brain


def prepare():
    """The examples need bitter cells and transmitters' scores, and are cut down to a test's size."""
    cns = brain.load("flywire-783")
    bitter = cns.select("subclass=sugar/water,side=L")[::3]
    cns = cns.annotate({"id": bitter, "subclass": ["bitter"] * bitter.size})
    cns = cns.annotate({"id": cns.ids, "nt_confidence": [0.9] * cns.n_neurons})
    for folder in Path(), Path("examples"):
        cns.save(folder / "flywire-783")
    for path in Path("examples").glob("shiu-*.toml"):
        smaller = {"trials = 30": "trials = 2", "_ms = 1000": "_ms = 50", "active = 200": "active = 3"}
        for old, new in smaller.items():
            path.write_text(path.read_text().replace(old, new))


def check(names, printed):
    assert names["doses"].table["rate_hz"].any() and len(names["responsive"]) == 3
    assert len(set(names["doubts"].table["rate_hz"])) > 2
    assert brain.Sweep.load("figure-3a").n_points == 121
