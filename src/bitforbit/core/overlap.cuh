// A launch may begin while the kernel before it still runs. Nothing touches global memory before this, and
// no pointer is `__restrict__`: the compiler would take the data for constant, and might load it too soon.
__device__ __forceinline__ void follow_earlier_kernels(bool release_next) {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (release_next) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
