import pytest

from bitforbit.brain import golden


def test_the_doctor_finds_every_device_right(bitforbit):
    result = bitforbit("doctor --json")
    assert (result.status, result.json["passed"]) == (0, True)
    assert [each["name"] for each in result.json["devices"]][:2] == ["reference", "cpu"]
    assert all(each["checks"] for each in result.json["devices"]) and "numba" in result.json["versions"]
    assert (result.json["cuda_problem"] is None) == (len(result.json["devices"]) > 2)


@pytest.mark.parametrize(
    ("check", "shown"),
    [
        (lambda device: {"flush": device != "cpu"}, "WRONG: flush"),
        (lambda _: 1 / 0, "FAILED: ZeroDivisionError"),
    ],
)
def test_the_doctor_fails_on_a_faulty_device(bitforbit, monkeypatch, check, shown):
    monkeypatch.setattr(golden, "check", check)
    result = bitforbit("doctor")
    assert result.status == 1 and shown in result.out
