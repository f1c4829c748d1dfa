"""The annotations that every connectome has, and the spellings that sources use for their values."""

ANNOTATIONS = ("type", "instance", "superclass", "class", "subclass", "side", "transmitter")

SIGNS = {
    "acetylcholine": 1,
    "dopamine": 1,
    "octopamine": 1,
    "serotonin": 1,
    "gaba": -1,
    "glutamate": -1,
    "histamine": -1,
    "unclear": 0,
}

# The keys of the three tables below are case-folded.
TRANSMITTERS = {
    **{name: name for name in SIGNS},
    "ach": "acetylcholine",
    "da": "dopamine",
    **dict.fromkeys(["oct", "oa"], "octopamine"),
    **dict.fromkeys(["ser", "5ht", "5-ht"], "serotonin"),
    **dict.fromkeys(["glut", "glu"], "glutamate"),
    **dict.fromkeys(["hist", "his"], "histamine"),
    "unknown": "unclear",
}

SIDES = {
    **dict.fromkeys(["l", "left", "lhs"], "L"),
    **dict.fromkeys(["r", "right", "rhs"], "R"),
    **dict.fromkeys(["m", "mid", "middle", "midline", "c", "center", "centre"], "M"),
}

MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "none", "null"}
