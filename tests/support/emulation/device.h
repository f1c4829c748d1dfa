// CUDA's built-in types, variables and intrinsics, which NVRTC predefines, implemented for g++.
#include "runtime.h"

#define __EMULATED__ 1
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : emulation::fail("a false assumption"))
#define threadIdx (emulation::running->thread)
#define blockIdx (emulation::running->block)
#define blockDim (emulation::running->block_size)
#define gridDim (emulation::running->grid_size)
constexpr int warpSize = 32;
typedef __SIZE_TYPE__ size_t;
extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t) noexcept;

#define VECTORS(name, T) \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
    struct alignas(4 * sizeof(T) > 16 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(double, double) VECTORS(int, int) VECTORS(uint, unsigned)
VECTORS(short, short) VECTORS(ushort, unsigned short) VECTORS(char, signed char) VECTORS(uchar, unsigned char)
VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long)
#undef VECTORS

namespace emulation {
template <class To, class From> To bit_cast(From value) {
    To result{};
    __builtin_memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}
// Keeps a parameter out of template deduction, so that it converts as with CUDA's overloads.
template <class T> struct Identity { using Type = T; };
template <class T> using NonDeduced = typename Identity<T>::Type;

template <class T> T shuffle(unsigned mask, T value, int source) {
    return bit_cast<T>(collective(mask, SHUFFLE, bit_cast<Word>(value), source));
}
template <class T, class Change> T atomic(T* address, Change change) {
    pause();
    const T old = *address, value = change(old);
    if (value != old) progress();
    return *address = value, old;
}
template <class T> T& shared(Slot& slot) { return *reinterpret_cast<T*>(static_shared(slot, sizeof(T), alignof(T))); }

// `signature` lists each kernel parameter's size and kind (struct, integer or float), so that a launch's arguments
// can be checked. `call` takes a pointer to each argument, as cuLaunchKernel does.
template <class T> constexpr char KIND = __is_class(T) ? 's' : 'i';
template <> inline constexpr char KIND<float> = 'f';
template <> inline constexpr char KIND<double> = 'f';
template <class... T> const int* signature(void (*)(T...)) {
    static const int words[] = {(int(sizeof(T)) << 8 | KIND<T>)..., 0};
    return words;
}
template <int... I> struct Indices {};
template <class... T, int... I> void call(void (*kernel)(T...), void** values, Indices<I...>) {
    kernel(bit_cast<T>(*static_cast<T*>(values[I]))...);
}
template <class... T> void call(void (*kernel)(T...), void** values) {
    call(kernel, values, Indices<__integer_pack(int(sizeof...(T)))...>{});
}
// The first argument of __launch_bounds__: the most threads in a block.
constexpr int first(int value = 1024, int = 0, int = 0) { return value; }
}  // namespace emulation

// Arithmetic. The GPU's approximate functions are libm's here, so their last bits differ.
#define EXACT(name, sign) \
    inline double __d##name##_rn(double a, double b) { return a sign b; } \
    inline float __f##name##_rn(float a, float b) { return a sign b; }
EXACT(add, +) EXACT(sub, -) EXACT(mul, *) EXACT(div, /)
#undef EXACT
#define UNARY(name) \
    inline double name(double x) { return __builtin_##name(x); } \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline float name##f(float x) { return __builtin_##name##f(x); }
#define BINARY(name) \
    inline double name(double x, double y) { return __builtin_##name(x, y); } \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); }
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(exp2) UNARY(log)
UNARY(log2) BINARY(copysign) BINARY(fmod)
#undef UNARY
#undef BINARY
#define __dsqrt_rn __builtin_sqrt
#define __fsqrt_rn __builtin_sqrtf
#define __fma_rn __builtin_fma
#define __fmaf_rn __builtin_fmaf
#define fma __builtin_fma
#define fmaf __builtin_fmaf
#define __expf __builtin_expf
#define isnan __builtin_isnan
#define isinf __builtin_isinf
#define isfinite __builtin_isfinite
inline float __frcp_rn(float x) { return 1 / x; }
inline double __drcp_rn(double x) { return 1 / x; }
inline float rsqrtf(float x) { return 1 / __builtin_sqrt(x); }
// As on a GPU, a NaN is ignored and -0 is below 0.
#define EXTREMES(T, minimum, maximum) \
    inline T minimum(T a, T b) { return b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b; } \
    inline T maximum(T a, T b) { return b != b || a > b || (a == b && __builtin_signbit(b)) ? a : b; }
EXTREMES(float, fminf, fmaxf) EXTREMES(float, fmin, fmax) EXTREMES(double, fmin, fmax)
EXTREMES(float, min, max) EXTREMES(double, min, max)
#undef EXTREMES
template <class A, class B> auto min(A a, B b) { return a < b ? decltype(a + b)(a) : decltype(a + b)(b); }
template <class A, class B> auto max(A a, B b) { return a > b ? decltype(a + b)(a) : decltype(a + b)(b); }
template <class T> T abs(T x) { return x < 0 ? -x : x; }

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return (1ull * high << 32 | low) >> (by & 31); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return (1ull * high << 32 | low) << (by & 31) >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= ((1ull * high << 32 | low) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

#define BITS(name, From, To) inline To name(From x) { return emulation::bit_cast<To>(x); }
BITS(__longlong_as_double, long long, double) BITS(__double_as_longlong, double, long long)
BITS(__uint_as_float, unsigned, float) BITS(__float_as_uint, float, unsigned)
BITS(__int_as_float, int, float) BITS(__float_as_int, float, int) BITS(__double2loint, double, int)
#undef BITS
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline double __hiloint2double(int high, int low) { return __longlong_as_double(1ull * high << 32 | unsigned(low)); }
inline float __double2float_rn(double x) { return x; }
// Conversions to integers saturate. A NaN gives an arbitrary value, so a kernel that depends on it fails its tests.
#define TO(name, T, low, high) \
    inline T __double2##name##_rz(double x) { return x != x ? 77 : x <= low ? low : x >= high ? high : (T)x; } \
    inline T __float2##name##_rz(float x) { return __double2##name##_rz(x); } \
    inline T __double2##name##_rn(double x) { return __double2##name##_rz(rint(x)); } \
    inline T __float2##name##_rn(float x) { return __double2##name##_rn(x); } \
    inline float __##name##2float_rn(T x) { return x; } \
    inline double __##name##2double_rn(T x) { return x; }
TO(int, int, -2147483647 - 1, 2147483647) TO(uint, unsigned, 0u, ~0u)
TO(ll, long long, -9223372036854775807 - 1, 9223372036854775807) TO(ull, unsigned long long, 0ull, ~0ull)
#undef TO

// What PTX's cvt does with the half types, which are 16-bit integers here.
namespace emulation {
inline float from_float16(unsigned short x) { return bit_cast<_Float16>(x); }
inline unsigned short to_float16(float x) { return x != x ? 0x7FFF : bit_cast<unsigned short>(_Float16(x)); }
inline float from_bfloat16(unsigned short x) { return bit_cast<float>(unsigned(x) << 16); }
inline unsigned short to_bfloat16(float x) {
    const unsigned word = bit_cast<unsigned>(x);
    return x != x ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
}
}  // namespace emulation

// Memory. Volatile loads do not yield, so a spin-wait needs one of these, or __nanosleep.
#define LOAD(name) template <class T> T name(const T* address) { return *address; }
#define STORE(name) \
    template <class T> void name(T* address, emulation::NonDeduced<T> value) { emulation::progress(), *address = value; }
LOAD(__ldg) LOAD(__ldca) LOAD(__ldcg) LOAD(__ldcs) LOAD(__ldlu) STORE(__stwb) STORE(__stcg) STORE(__stcs) STORE(__stwt)
#undef LOAD
#undef STORE
template <class T> T __ldcv(const T* address) { return emulation::pause(), *address; }
#define ATOMIC(name, result) \
    template <class T> T atomic##name(T* address, emulation::NonDeduced<T> value) { \
        return emulation::atomic(address, [&](T old) -> T { return result; }); \
    }
ATOMIC(Add, old + value) ATOMIC(Sub, old - value) ATOMIC(Exch, value) ATOMIC(Min, min(old, value))
ATOMIC(Max, max(old, value)) ATOMIC(And, old & value) ATOMIC(Or, old | value) ATOMIC(Xor, old ^ value)
ATOMIC(Inc, old >= value ? 0 : old + 1) ATOMIC(Dec, old == 0 || old > value ? value : old - 1)
#undef ATOMIC
template <class T> T atomicCAS(T* address, emulation::NonDeduced<T> expected, emulation::NonDeduced<T> value) {
    return emulation::atomic(address, [&](T old) { return old == expected ? value : old; });
}
inline void __threadfence() { emulation::pause(); }
inline void __threadfence_block() { emulation::pause(); }
inline void __threadfence_system() { emulation::pause(); }
inline void __nanosleep(unsigned) { emulation::pause(); }
inline long long clock64() { return emulation::ticks(); }
[[noreturn]] inline void __trap() { emulation::fail("a trap"); }

// Blocks and warps.
inline void __syncthreads() { emulation::block_barrier(0); }
inline int __syncthreads_count(int vote) { return emulation::block_barrier(vote); }
inline int __syncthreads_or(int vote) { return emulation::block_barrier(vote) != 0; }
inline int __syncthreads_and(int vote) { return emulation::block_barrier(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulation::collective(mask, emulation::OR, 0, 0); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emulation::collective(mask, emulation::BALLOT, vote != 0, 0); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T> unsigned __match_any_sync(unsigned mask, T value) {
    return emulation::collective(mask, emulation::MATCH, emulation::bit_cast<emulation::Word>(value), 0);
}
#define SHUFFLE_FROM(name, source) \
    template <class T> T name(unsigned mask, T value, int by, int width = 32) { \
        const int lane = emulation::running->lane, low = lane & -width, high = low + width; \
        return emulation::shuffle(mask, value, source); \
    }
SHUFFLE_FROM(__shfl_sync, low + (by & (width - 1)))
SHUFFLE_FROM(__shfl_xor_sync, (lane ^ by) < high ? lane ^ by : lane)
SHUFFLE_FROM(__shfl_down_sync, lane + by < high ? lane + by : lane)
SHUFFLE_FROM(__shfl_up_sync, lane - by >= low ? lane - by : lane)
#undef SHUFFLE_FROM
#if __CUDA_ARCH__ >= 800
#define REDUCE(name, T, kind) \
    inline T __reduce_##name##_sync(unsigned mask, T value) { return emulation::collective(mask, emulation::kind, value, 0); }
REDUCE(add, unsigned, ADD) REDUCE(min, unsigned, MIN) REDUCE(max, unsigned, MAX) REDUCE(add, int, ADD)
REDUCE(min, int, SIGNED_MIN) REDUCE(max, int, SIGNED_MAX) REDUCE(and, unsigned, AND) REDUCE(or, unsigned, OR)
REDUCE(xor, unsigned, XOR)
#undef REDUCE
#endif

// Clusters.
inline size_t __cvta_generic_to_shared(const void* address) { return emulation::shared_offset(address); }
inline void* __cvta_shared_to_generic(size_t offset) { return emulation::shared_address(offset, emulation::running->rank); }
#if __CUDA_ARCH__ >= 900
inline unsigned __clusterRelativeBlockRank() { return emulation::running->rank; }
inline unsigned __clusterSizeInBlocks() { return emulation::running->cluster_size; }
inline void __cluster_barrier_arrive() { emulation::cluster_arrive(); }
inline void __cluster_barrier_arrive_relaxed() { emulation::cluster_arrive(); }
inline void __cluster_barrier_wait() { emulation::cluster_wait(); }
inline void* __cluster_map_shared_rank(const void* address, unsigned rank) {
    return emulation::shared_address(emulation::shared_offset(address), rank);
}
#endif
