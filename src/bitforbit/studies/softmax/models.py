"""Whole language models under `torch.compile(backend="bitforbit")`, beside eager PyTorch in float32."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

from bitforbit.core.errors import Error
from bitforbit.report import Table
from bitforbit.studies.harness import timing
from bitforbit.studies.harness.isolation import JobError, Process, Unavailable
from bitforbit.studies.harness.report import table, text
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.softmax.ratios import fastest, ratio
from bitforbit.studies.softmax.results import PYTORCH, Benchmark, EntryTiming, Run, Runs, Workload
from bitforbit.studies.softmax.workloads import FULL, Setting, digest

PART = "models"
NAMES = ("GPT-2", "SmolLM2-135M")
PREFILL, DECODING = "prefill", "decoding"
_TIMEOUT_S = 900  # Dynamo traces a model's layers one by one, and a CPU's prefill takes seconds.
_BUDGET_S = 10  # for the rounds of one workload
_WARM_UP, _STEPS = 2, 3  # Calls before the rounds, and tokens that are decoded in one.
_TOLERANCE = 1e-3  # of a logit, beside PyTorch's


def workloads_of(name: str, setting: Setting) -> list[Workload]:
    """Rows are texts. Columns are their tokens, or those that the cache holds when decoding starts."""
    clock: Any = "CPU" if setting.device == "cpu" else "GPU"
    length = 512 if setting.sizes == FULL else 64
    decoding = [Workload(clock, f"{name}, {DECODING}", rows, length // 4) for rows in (1, 16)]
    return [Workload(clock, f"{name}, {PREFILL}", 8, length), *decoding]


@functools.lru_cache(1)
def _models(name: str, setting: Setting) -> tuple[Any, dict[str, Any]]:
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec("transformers")):
        raise Unavailable("PyTorch or transformers is not installed. Run: pip install torch transformers")
    torch = importlib.import_module("torch")
    built = importlib.import_module("bitforbit.studies.softmax.language_models")
    try:
        backend = importlib.import_module("bitforbit.backend.entry").backend
    except Error as error:  # PyTorch is too old or too new.
        raise Unavailable(str(error)) from None
    kind, settings = built.ARCHITECTURES[name]
    settings = settings if setting.sizes == FULL else settings | {"num_hidden_layers": 1, "vocab_size": 2048}
    eager = built.synthetic(kind, settings, setting.seed).to(setting.device).requires_grad_(False)
    torch.set_float32_matmul_precision("highest")  # no TF32
    return built, {OURS: torch.compile(eager, backend=backend), PYTORCH: eager}


def prepared(setting: Setting, workload: Workload) -> Callable[[], Benchmark]:
    """Compile and check both sides. The function that is returned times them."""
    name, _, work = workload.operator.rpartition(", ")
    built, models = _models(name, setting)
    steps = _STEPS if work == DECODING else 1
    more = _WARM_UP + steps * setting.sizes.rounds if work == DECODING else 0
    # A cache for one text is cut from that of two, which spares Dynamo another kind of call.
    ids = built.tokens(models[PYTORCH], max(workload.rows, 2), workload.columns + more, setting.seed)
    text, rest = ids[:, : workload.columns], ids[: workload.rows, workload.columns :]
    if work == DECODING:
        calls = {who: built.decoder(model, text, rest) for who, model in models.items()}
    else:
        calls = {who: lambda model=model: model(text).logits for who, model in models.items()}
    rows = {who: timing.looped(call, _WARM_UP)()[0, -1].cpu().numpy() for who, call in calls.items()}
    agree = bool(abs(rows[OURS] - rows[PYTORCH]).max() <= _TOLERANCE)

    def sample(who: str) -> float:
        # Reading a logit waits for the GPU, as choosing the next token would.
        return timing.timed(timing.looped(lambda: calls[who]()[0, -1, 0].item(), steps))[1] / steps

    def timed() -> Benchmark:
        found = timing.rounds(sample, list(calls), setting.sizes.rounds, setting.seed, _BUDGET_S)
        timings = (EntryTiming(who, each, 0, agree, digest(rows[who])) for who, each in found.items())
        return Benchmark(PART, workload, tuple(timings))

    return timed


def _benchmark(setting: Setting, workload: Workload) -> Benchmark:
    return prepared(setting, workload)()


def measure(setting: Setting, run: Run, announce: Callable[[str], None]) -> None:
    with Process(_TIMEOUT_S) as process:
        for name in NAMES:
            found, subject = [], f"{OURS}, {name}"
            try:
                for workload in workloads_of(name, setting):
                    announce(f"Timing {workload}")
                    run.benchmarks.append(benchmark := process.run(_benchmark, setting, workload))
                    found += [each for each in benchmark.timings if each.implementation == OURS]
            except JobError as error:
                run.note(PART, subject, error.status, str(error))
                continue
            if not all(each.correct for each in found):
                run.note(PART, subject, "fail", f"A logit is over {_TOLERANCE:g} from PyTorch's.")
            elif found[1].row_digest != found[2].row_digest:
                run.note(PART, subject, "fail", "A decoded token's logits change with the batch.")
            else:
                run.note(PART, subject, "pass", "Right, and the same bits alone and in a batch.")


def tables(study: Runs) -> Iterator[Table]:
    ours, eager = fastest(OURS), fastest(PYTORCH)
    for clock in "GPU", "CPU":
        for hardware, benchmarks in study.benchmarks(PART, clock).items():
            yield table(f"Models with synthetic weights: ms a call by the wall clock, {hardware}", ({
                "Work": b.workload.operator, "Texts": b.workload.rows, "Tokens": b.workload.columns,
                **{timing.implementation: timing.wall_s * 1e3 for timing in b.timings},
                "Our time over PyTorch's (99%)": text(ratio([b], ours, eager)),
                "Our digest": (own := ours(b)) and own.row_digest,
            } for b in sorted(benchmarks, key=lambda b: b.workload.operator)))  # fmt: skip
