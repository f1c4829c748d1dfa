import sys

import ml_dtypes
import numpy as np
import pytest
from support import emulation

SOURCE = r"""
#define KERNEL extern "C" __global__ void
KERNEL __launch_bounds__(128) total(const float4* x, float* out, int barrier) {
    __shared__ float sums[4], unused[2][3];
    const float4 four = x[blockIdx.x * blockDim.x + threadIdx.x];
    float sum = four.x + four.y + four.z + four.w;
    for (int by = 16; by; by /= 2) sum += __shfl_xor_sync(~0u, sum, by);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
    if (barrier) __syncthreads();
    if (threadIdx.x == 0) out[blockIdx.x] = sums[0] + sums[1] + sums[2] + sums[3];
}
KERNEL warp(int* out) {
    const int lane = threadIdx.x;
    if (lane >= 30) return;
    out += 4 * lane;
    out[0] = __ballot_sync(~0u, lane % 2), out[1] = __reduce_min_sync(~0u, 3 - lane);
    out[2] = __shfl_up_sync(~0u, lane, 1, 8);
    out[3] = __shfl_sync(lane < 16 ? 0xFFFF : 0xFFFF0000, lane, 2, 16);
}
KERNEL meet(unsigned* count, unsigned* out) {
    const unsigned blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x;
    atomicAdd(count, 1);
    while (*(volatile unsigned*)count < blocks) __nanosleep(20);
    out[block] = *count;
}
KERNEL ring(int* out, int before, int after) {
    extern __shared__ __align__(16) int inbox[];
    const unsigned next = (__clusterRelativeBlockRank() + 1) % __clusterSizeInBlocks();
    if (before) __cluster_barrier_arrive(), __cluster_barrier_wait();
    static_cast<int*>(__cluster_map_shared_rank(inbox, next))[threadIdx.x] = blockIdx.x;
    if (after) __cluster_barrier_arrive(), __cluster_barrier_wait();
    out[blockIdx.x] = inbox[0];
}
KERNEL stuck() { threadIdx.x ? __syncthreads() : __syncwarp(); }
KERNEL narrow(const float* x, unsigned short* out) {
    out[2 * threadIdx.x] = emulation::to_float16(x[threadIdx.x]);
    out[2 * threadIdx.x + 1] = emulation::to_bfloat16(x[threadIdx.x]);
}
"""
X = np.arange(3 * 512, dtype=np.float32)


@pytest.fixture(scope="module")
def kernels():
    return emulation.compiled(SOURCE)


def test_a_block_sums_and_a_missing_barrier_shows(kernels):
    def totals(barrier, seed):
        out = np.zeros(3, np.float32)
        kernels["total"](3, 128, X, out, barrier, seed=seed)
        return out.tolist() == X.reshape(3, -1).sum(1).tolist()

    assert all(totals(1, seed) for seed in range(8))
    assert not all(totals(0, seed) for seed in range(3))


def test_warps_vote_reduce_and_shuffle(kernels):
    out = np.zeros((30, 4), np.int32)
    kernels["warp"](1, 32, out)
    assert out.tolist() == [[0x2AAAAAAA, -26, i - (i % 8 > 0), i // 16 * 16 + 2] for i in range(30)]


def test_a_spin_wait_ends_only_if_every_block_is_resident(kernels):
    out = np.zeros(6, np.uint32)
    kernels["meet"]((3, 2), 1, np.zeros(1, np.uint32), out, resident=6)
    assert out.tolist() == [6] * 6
    count = np.zeros(1, np.uint32)
    with pytest.raises(emulation.Fault, match="deadlock at a spin-wait"):
        kernels["meet"]((3, 2), 1, count, out, resident=5)


def test_a_cluster_shares_memory_between_two_barriers(kernels):
    def passed(before, after, seed):
        out = np.zeros(8, np.int32)
        try:
            kernels["ring"](8, 32, out, before, after, cluster=4, shared_bytes=128, seed=seed)
        except emulation.Fault:
            return False
        return out.tolist() == [3, 0, 1, 2, 7, 4, 5, 6]

    assert all(passed(1, 1, seed) for seed in range(8))
    assert not passed(0, 1, 0) and not passed(1, 0, 0)


def test_faults_are_named(kernels):
    out = np.zeros(8, np.float32)
    for message, name, arguments, options in [
        ("misaligned address at source.cu:5", "total", (1, 128, X[1:], out, 1), {}),
        ("illegal address", "total", (1, 128, 4096, out, 1), {}),
        ("cannot be launched", "total", (1, 256, X, out, 1), {}),
        ("passed for an integer", "total", (1, 128, X, out, 1.0), {}),
        ("deadlock", "stuck", (1, 2), {}),
        ("past the block's dynamic shared", "ring", (2, 32, out, 1, 1), {"cluster": 2, "shared_bytes": 64}),
    ]:
        with pytest.raises(emulation.Fault, match=message):
            kernels[name](*arguments, **options)


def test_half_types_round_as_numpys(kernels):
    x = np.float32([1 + 2**-11, 1 + 3 * 2**-8, 6e-8, -0.0, np.inf, 0.1])
    out = np.zeros((len(x), 2), np.uint16)
    kernels["narrow"](1, len(x), x, out)
    assert out.T.tolist() == [x.astype(each).view(np.uint16).tolist() for each in ("f2", ml_dtypes.bfloat16)]


def test_the_products_own_launching_code_runs():
    before = sys.modules.get("bitforbit.core.cuda"), sys.modules.get("cupy")
    with emulation.gpu() as card:
        from bitforbit.core import arrays, cuda, devices

        gpu = cuda.gpu(devices.resolve("cuda").index)
        with gpu.current():
            memory = cuda.Memory(gpu)
            x, out = arrays.CUPY.upload(X, "cuda:0"), memory.empty(3, np.float32)
            gpu.module(SOURCE).total(3, 128, arrays.library_of(x).address(x), out, 1)
            assert gpu.download(out).tolist() == X.reshape(3, -1).sum(1).tolist()
            with pytest.raises(emulation.Fault, match="illegal address"):
                gpu.module(SOURCE).total(1, 128, x[-508:].data.ptr, out, 1)
            with pytest.raises(emulation.Fault, match="too many for a cooperative launch"):
                gpu.module(SOURCE).meet(33, 1, out, out, cooperative=True)
        assert card.launches[0][:3] == ("total", (3, 1, 1), (128, 1, 1))
    assert (sys.modules.get("bitforbit.core.cuda"), sys.modules.get("cupy")) == before
