"""What guides/census.md says of its examples."""


def check(names, printed):
    assert (names["c"].rows["solve"], names["c"].findings) == (9, ("eye: 3, against a budget of 1.",))
