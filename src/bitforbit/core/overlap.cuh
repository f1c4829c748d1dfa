// With programmatic dependent launch, a kernel may begin while its predecessor still runs. This waits for it.
// Touch no global memory before the call, and use no `__restrict__`, which lets loads move above it.
__device__ __forceinline__ void follow_earlier_kernels(bool release_next) {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (release_next) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
