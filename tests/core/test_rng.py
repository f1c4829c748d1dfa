import numpy as np
import pytest

from bitforbit.core import jit, lanes, rng
from bitforbit.core.lanes import vectors

# Counter, key and result, as Random123 publishes them for Philox4x32-10.
PUBLISHED = np.array(
    [
        [int(word, 16) for word in line.split()]
        for line in (
            "00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8",
            "ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd",
            "243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1",
        )
    ],
    np.uint32,
)
IN_VECTORS = vectors.to_numba(rng.PHILOX)


def by_numpy(given):
    return np.array(rng.philox(tuple(given[:4]), tuple(given[4:])))


@jit.kernel
def by_vectors(given):
    words = IN_VECTORS((given[0], given[1], given[2], given[3]), (given[4], given[5]))
    out = np.empty((4, vectors.WIDTH), np.uint32)
    for i in range(4):
        vectors.store(out, i * vectors.WIDTH, words[i])
    return out[:, -1]


def by_cuda(given):
    from bitforbit.core import cuda

    source = f"""{lanes.to_cuda(rng.PHILOX)}
    extern "C" __global__ void draw(const unsigned* given, unsigned* out) {{
        const unsigned counter[] = {{given[0], given[1], given[2], given[3]}}, key[] = {{given[4], given[5]}};
        philox(counter, key, out[0], out[1], out[2], out[3]);
    }}"""
    gpu = cuda.gpu(0)
    with gpu.current():
        memory = cuda.Memory(gpu)
        on_device, out = memory.upload(given), memory.zeros(4, np.uint32)
        gpu.module(source).draw(1, 1, on_device, out)
        return gpu.download(out)


@pytest.mark.parametrize("target", [by_numpy, by_vectors, pytest.param(by_cuda, marks=pytest.mark.gpu)])
def test_the_published_vectors(target):
    assert [target(row[:6]).tolist() for row in PUBLISHED] == PUBLISHED[:, 6:].tolist()


def test_a_draw_does_not_depend_on_those_beside_it():
    assert by_numpy(PUBLISHED.T[:6]).T.tolist() == PUBLISHED[:, 6:].tolist()


@pytest.mark.parametrize(
    ("value", "expected"),
    [(2**32 + 5, (5, 1)), (2**64 - 1, (2**32 - 1, 2**32 - 1)), (np.int64(-2), (2**32 - 2, 2**32 - 1))],
)
def test_halves_keep_every_bit(value, expected):
    assert tuple(map(int, rng.halves(value))) == expected
