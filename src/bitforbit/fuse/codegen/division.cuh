// Correctly rounded float64 division without a branch.
//
// CUDA's own division branches, so no two overlap, and it takes its slow path for a dividend of zero, which
// masks make common. This one clears `exact` where it may be wrong, and the point is then done again.

#ifdef __CUDACC_RTC__
// Good to about 20 bits.
__device__ __forceinline__ double rough_reciprocal(double b) {
    double r;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(r) : "d"(b));
    return r;
}
#endif

// The sign and exponent as a float32, whose comparisons leave the float64 units free. NaN stays NaN.
__device__ __forceinline__ float upper(double x) { return __uint_as_float(__double_as_longlong(x) >> 32); }

// The first step leaves a neighbour of 1 / b. The second then rounds correctly, unless b's digits are all
// ones (Markstein, 1990).
__device__ __forceinline__ double reciprocal(double b, bool& exact) {
    const float size = fabsf(upper(b));
    exact &= (size >= upper(0x1p-300)) & (size < upper(0x1p300)) & ((unsigned)__double_as_longlong(b) != ~0u);
    const double rough = rough_reciprocal(b), error = __fma_rn(-b, rough, 1.0);
    const double near = __fma_rn(rough, __fma_rn(error, error, error), rough);
    return __fma_rn(near, __fma_rn(-b, near, 1.0), near);
}

// With r the rounded 1 / b, one correction is enough while nothing underflows (Brisebarre, Muller and Raina,
// 2004). An overflow gives NaN or infinity, whose upper halves are NaN and fail the comparison.
__device__ __forceinline__ double quotient(double a, double b, double r, bool& exact) {
    const double guess = __dmul_rn(a, r), q = __fma_rn(r, __fma_rn(-b, guess, a), guess);
    exact &= (fabsf(upper(q)) >= upper(0x1p-600)) | (a == 0.0);
    return copysign(q, guess);  // The correction loses a zero's sign.
}
