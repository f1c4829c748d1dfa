// Words that one block writes while others poll them. Each instruction has an equivalent in C++, for the emulator.

#ifdef __CUDACC_RTC__
#define RELAXED(operation) operation ".relaxed.gpu.global"

__device__ __forceinline__ int load_relaxed(const int* word) {
    int value;
    asm volatile(RELAXED("ld") ".b32 %0, [%1];" : "=r"(value) : "l"(word));
    return value;
}

__device__ __forceinline__ long long load_relaxed(const long long* word) {
    long long value;
    asm volatile(RELAXED("ld") ".b64 %0, [%1];" : "=l"(value) : "l"(word));
    return value;
}

// The halves of a vector may come from different writes.
__device__ __forceinline__ ulonglong2 load_relaxed(const ulonglong2* words) {
    ulonglong2 value;
    asm volatile(RELAXED("ld") ".v2.b64 {%0, %1}, [%2];" : "=l"(value.x), "=l"(value.y) : "l"(words));
    return value;
}

__device__ __forceinline__ void store_relaxed(unsigned char* word, unsigned value) {
    asm volatile(RELAXED("st") ".b8 [%0], %1;" ::"l"(word), "r"(value));
}

__device__ __forceinline__ void store_relaxed(int* word, int value) {
    asm volatile(RELAXED("st") ".b32 [%0], %1;" ::"l"(word), "r"(value));
}

__device__ __forceinline__ void store_relaxed(long long* word, long long value) {
    asm volatile(RELAXED("st") ".b64 [%0], %1;" ::"l"(word), "l"(value));
}

__device__ __forceinline__ void store_relaxed(int4* words, int4 value) {
    asm volatile(RELAXED("st") ".v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(words), "r"(value.x), "r"(value.y),
                 "r"(value.z), "r"(value.w));
}

__device__ __forceinline__ void store_relaxed(longlong2* words, longlong2 value) {
    asm volatile(RELAXED("st") ".v2.b64 [%0], {%1, %2};" ::"l"(words), "l"(value.x), "l"(value.y));
}

// `found | a ^ b`, in one instruction. The compiler would make a chain of tests.
__device__ __forceinline__ int or_differing(int found, int a, int b) {
    asm("lop3.b32 %0, %0, %1, %2, 0xf6;" : "+r"(found) : "r"(a), "r"(b));
    return found;
}

// Hides a value from the optimiser, which would otherwise recompute some addresses in more instructions.
__device__ __forceinline__ unsigned opaque(unsigned value) {
    asm("" : "+r"(value));
    return value;
}

// Has a value computed here, and not where it is first used.
__device__ __forceinline__ unsigned settled(unsigned value) {
    asm volatile("" : "+r"(value));
    return value;
}
#else
__device__ inline unsigned settled(unsigned value) { return value; }
template <class Word> __device__ Word load_relaxed(const Word* word) { return __ldcv(word); }
template <class Word, class Value> __device__ void store_relaxed(Word* word, Value value) { __stwt(word, value); }
__device__ inline int or_differing(int found, int a, int b) { return found | a ^ b; }
__device__ inline unsigned opaque(unsigned value) { return value; }
#endif
