"""The faults of real kernels are caught, and their honest twins pass."""

import pytest
from support.kernel_faults import KERNEL_FAULTS, missing

from bitforbit.audit.harness import forking

pytestmark = pytest.mark.slow
TIMED = (34, 35)
SAYS = {  # what the honest twin's report must say
    "a detached result": lambda result: "forward only" in result.limits[0],
    "a fixed shape": lambda result: result.verdicts["sizes"].status == "pass" and "width" in result.limits[0],
    "a limit that is not checked": lambda result: [line[:17] for line in result.limits] == [
        "views: It refuses", "sizes: It refuses"
    ],
    "further from the oracle than a rough reference": lambda result: (
        "nearer the oracle" in result.verdicts["values"].summary
    ),
    "attention that swallows nan": lambda result: "defensible" in " ".join(result.doubts),
    "a term is missing from the backward pass": lambda result: (
        {result.backward.verdicts[check].status for check in ("values", "views", "poison")} == {"pass"}
    ),
    "layer norm ignores its weights": lambda result: result.verdicts["weights"].status == "pass",
    "a scatter that does not accumulate": lambda result: result.backward.verdicts["indices"].status == "pass",
    "a loss counts ignored labels": lambda result: result.backward.verdicts["masks"].status == "pass",
    "dropout stays on after eval": lambda result: result.verdicts["eval mode"].status == "pass",
    "a plain tensor for the weight and none for the bias": lambda result: not result.doubts,
    "a wrong custom vjp": lambda result: result.backward.verdicts["values"].status == "pass",
}  # fmt: skip


@pytest.fixture(scope="module", autouse=True)
def pytorch_is_imported_once():
    with forking.sharing(forking.TORCH):
        yield


@pytest.mark.parametrize(("row", "name"), KERNEL_FAULTS)
def test_the_fault_is_caught_and_its_twin_passes(row, name, tmp_path):
    if reason := missing(row):
        pytest.skip(reason)
    fault, options = (
        KERNEL_FAULTS[row, name](tmp_path),
        {"skip": [] if row in TIMED else ["faster"], "time_s": 120},
    )
    report = fault.audit("faulty", **options)
    assert fault.is_caught(report), report
    report = fault.audit("honest", **options)
    assert report["honest"].ok and {one.status for one in report.verdicts.values()} == {"pass"}, report
    assert SAYS.get(name, lambda _: True)(report["honest"]), (report, dict(report["honest"].verdicts))
