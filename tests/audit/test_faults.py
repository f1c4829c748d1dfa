"""Every fault is caught by the check that should catch it, and the honest candidate beside it passes."""

import pytest
from support.faults import FAULTS
from support.gpu_faults import GPU_FAULTS

TIMED = (21, 22, 23)
ALL = [
    pytest.param(
        make,
        id=f"{row} {name}",
        marks=[pytest.mark.gpu, *[pytest.mark.alone] * (row in TIMED)] * (catalogue is GPU_FAULTS),
    )
    for catalogue in (FAULTS, GPU_FAULTS)
    for (row, name), make in catalogue.items()
]


def test_every_row_has_a_fault():
    assert {row for row, _ in (*FAULTS, *GPU_FAULTS)} == set(range(1, 28))


@pytest.mark.slow
@pytest.mark.parametrize("make", ALL)
def test_the_fault_is_caught(make, tmp_path):
    fault = make(tmp_path)
    report = fault.audit("faulty")
    assert fault.is_caught(report), (report, dict(report["faulty"].verdicts), report["faulty"].timing)


@pytest.mark.slow
@pytest.mark.parametrize("make", ALL)
def test_the_honest_candidate_passes(make, tmp_path):
    report = make(tmp_path).audit("honest")
    assert report.ok and report["honest"].rank == 1, report
    assert report["honest"].verdicts["values"].status == "pass"
