"""What the text of guides/closed-loops.md says of its examples."""


def check(names, printed):
    assert (names["same"].step(50, hz=99) == names["fly"].step(50, hz=99)).all()
