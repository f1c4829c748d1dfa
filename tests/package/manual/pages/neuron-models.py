from bitforbit import brain


def prepare():
    """The examples need FlyWire's names for cells of the antennal lobe, and an inhibiting DNge031."""
    cns = brain.load("flywire-783")
    smell = cns.select("class=olfactory")
    local, brake = (
        cns.partners(smell)["id"][:20],
        cns.partners("sign=1", "in").query("sign < 0")["id"].iloc[0],
    )
    cns = cns.annotate({"id": [*smell, brake], "type": ["ORN_VM6"] * smell.size + ["DNge031"]})
    cns.annotate({"id": local, "class": ["ALLN"] * local.size}).save("flywire-783")


def check(names, printed):
    assert names["after"].n_points == 6 and names["run"].n_spikes and len(names["right"].patches) > 1
    assert "identical" in printed
