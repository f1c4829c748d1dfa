"""What the study runs on: its sizes, its synthetic inputs, and their answers in float64."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

PLAIN, RMS = "softmax", "rms_softmax"
TILES, EPSILON = (4096, 8192), 1e-5
ROWS, COLUMNS = (1, 16, 32, 64), 131_072
ABSOLUTE, RELATIVE, ROW_BOUND = 1e-7, 2e-5, 2e-5
ROUNDS, SPEED, SWEEP, CPU, TOKENS = "rounds", "speed", "sweep", "cpu", "tokens"  # the timed parts
TIMEOUT_S = 120  # of one job
KINDS = ("normal", "large", "tiny", "spiked", "negative")

Shape = tuple[int, int]


class Case(NamedTuple):
    kind: str
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.columns:,}, {self.kind}"

    def drawn(self, seed: int | np.random.Generator) -> np.ndarray:
        """Draw the input. Its first row does not depend on the number of rows."""
        x = np.random.default_rng(seed).standard_normal((self.rows, self.columns), np.float32)
        if self.kind == "spiked":  # A few values then hold most of the probability.
            x[:, self.columns // 3 :: 1999] += 16
        if self.kind == "negative":  # This exposes a maximum that counts padding as zeros.
            x = -1 - abs(x)
        return x * np.float32({"large": 1e4, "tiny": 1e-3}.get(self.kind, 3))


_RAGGED = Case("negative", 2, 8193), Case("spiked", 3, 50_257)


@dataclass(frozen=True)
class Sizes:
    rows: tuple[int, ...] = ROWS
    columns: int = COLUMNS
    rounds: int = 21
    calls: int = 32  # in a graph
    tiles: tuple[int, ...] = TILES
    edge_cases: tuple[Case, ...] = (
        *(Case(kind, 2, 8193) for kind in KINDS),
        *(Case("normal", *shape) for shape in ((1, 1), (5, 3), (3, 513))),
        Case("spiked", 3, 50_257),
        Case("negative", 2, 270_001),  # more tiles than a warp has lanes
    )
    # 49 rows leave the last wave of a persistent kernel short.
    traced: tuple[Case, ...] = (*_RAGGED, Case("normal", 49, COLUMNS))
    stressed: Shape = (16, COLUMNS)
    replays: int = 1000
    stress_inputs: int = 8
    sanitized: tuple[Shape, ...] = ((2, 8193), (16, COLUMNS))
    audited: Shape = (4, COLUMNS)
    measured: Shape = (256, COLUMNS)  # for memory
    swept_rows: tuple[int, ...] = (1, 32, 512, 8192)
    swept_columns: tuple[int, ...] = (1024, 8192, 50_257, COLUMNS, 262_144)
    vocabulary: int = 151_936
    token_rows: tuple[int, int] = (4096, 64)  # of log-probabilities, and of sampling
    token_rows_on_cpu: tuple[int, int] = (32, 2)  # PyTorch takes a tenth of a second to sort one.
    inductor: bool = True

    @property
    def cases(self) -> tuple[Case, ...]:
        return (*self.edge_cases, *(Case("normal", rows, self.columns) for rows in self.rows))


FULL = Sizes()
QUICK = Sizes(
    rows=(1, 16), rounds=8, tiles=TILES[:1], traced=_RAGGED, replays=96, sanitized=FULL.sanitized[:1],
    audited=(2, 20_011), swept_rows=(512,), swept_columns=(1024, 50_257), token_rows=(512, 16),
    inductor=False,
)  # fmt: skip


class Setting(NamedTuple):
    """What every job is given."""

    device: str
    sizes: Sizes
    seed: int


def digest(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


def row_scales(x: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(np.square(x, dtype=np.float64).mean(1, keepdims=True) + EPSILON)


def exponentials(x: np.ndarray, operator: str = RMS) -> np.ndarray:
    shifted = x.astype(np.float64) - x.max(1, keepdims=True).astype(np.float64)
    return np.exp(shifted * row_scales(x) if operator == RMS else shifted)


def expected(x: np.ndarray, operator: str = RMS) -> np.ndarray:
    powers = exponentials(x, operator)
    return powers / powers.sum(1, keepdims=True)


def _finite(got: np.ndarray) -> np.ndarray:
    """Convert to float64, with huge numbers for NaN and infinity, which then fail every bound."""
    wide = got.astype(np.float64)
    return wide if np.isfinite(wide.sum()) else np.nan_to_num(wide, nan=1e38, posinf=1e38, neginf=-1e38)


def excess(
    got: np.ndarray, wanted: np.ndarray, absolute: float = ABSOLUTE, relative: float = RELATIVE
) -> float:
    """The greatest error, as a share of its bound."""
    bound = np.maximum(absolute + relative * abs(wanted), 1e-100)
    return float((abs(_finite(got) - wanted) / bound).max())


@dataclass(frozen=True)
class Errors:
    """An output's worst errors against float64."""

    element: float  # as a share of its bound
    row_l1: float
    row_sum: float

    @staticmethod
    def of(got: np.ndarray, wanted: np.ndarray) -> "Errors":
        wide = _finite(got)
        row_l1, row_sum = abs(wide - wanted).sum(1).max(), abs(wide.sum(1) - 1).max()
        return Errors(excess(got, wanted), float(row_l1), float(row_sum))

    @property
    def ok(self) -> bool:
        return self.element <= 1 and max(self.row_l1, self.row_sum) <= ROW_BOUND

    def __str__(self) -> str:
        rows = f"a row's L1 error {self.row_l1:.3g} and its sum's {self.row_sum:.3g}"
        return f"an element's error is {self.element:.3g} of its bound, {rows}"
