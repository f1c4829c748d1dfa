"""What the text of guides/audit.md says of its examples."""


def after(text, names):
    if "# False, True" in text:  # Later examples reuse the name.
        assert (names["report"].ok, names["report"]["clip"].ok) == (False, True)
        assert "On NaN in argument 0" in names["report"]["where"].findings[0]


def check(names, printed):
    assert (names["evidence"]["first_step"], names["evidence"]["first_wrong_step"]) == (0, 24)
