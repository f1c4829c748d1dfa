// The checker of stress replays. It runs in stream order, so the replays follow each other without a pause.

struct Comparison {
    const float* out;
    const double* expected;
    unsigned long long* verdict;  // [wrong elements, a sum of the bits that depends on their places]
    long long count;
    double absolute, relative;
};

extern "C" __global__ void compare(const Comparison job) {
    unsigned long long wrong = 0, digest = 0;
    for (long long at = blockIdx.x * blockDim.x + threadIdx.x; at < job.count; at += gridDim.x * blockDim.x) {
        const float got = job.out[at];
        const double expected = job.expected[at];
        wrong += !(fabs(got - expected) <= job.absolute + job.relative * expected);
        digest += __float_as_uint(got) * (2ull * at + 1);
    }
    if (wrong) atomicAdd(job.verdict, wrong);
    for (int lanes = 16; lanes; lanes /= 2) digest += __shfl_xor_sync(~0u, digest, lanes);
    if (threadIdx.x % 32 == 0) atomicAdd(job.verdict + 1, digest);
}
