// The interface between a compiled kernel (device.h) and the scheduler (runtime.cpp).
#pragma once

struct uint3 { unsigned x, y, z; };

namespace emulation {
using Word = unsigned long long;
enum Collective { SHUFFLE, BALLOT, ADD, MIN, MAX, SIGNED_MIN, SIGNED_MAX, AND, OR, XOR, MATCH };

// The running thread's built-in variables. `rank` is its block's within the cluster.
struct ThreadInfo {
    uint3 thread, block, block_size, grid_size;
    unsigned lane, rank, cluster_size, dynamic_bytes;
};
extern ThreadInfo* running;

[[noreturn]] void fail(const char* format, ...);
void pause();     // Lets other threads run.
void progress();  // Something has changed that a spinning thread may be waiting for.
Word ticks();
int block_barrier(int vote);  // Returns how many threads gave a nonzero vote.
Word collective(unsigned mask, Collective kind, Word value, int source);
void cluster_arrive();
void cluster_wait();

// Where a static __shared__ variable lies. It is assigned at its first use in each launch.
struct Slot { Word launch; unsigned offset; };
char* static_shared(Slot& slot, unsigned bytes, unsigned alignment);
char* dynamic_shared();
unsigned shared_offset(const void* address);
char* shared_address(unsigned offset, unsigned rank);
}  // namespace emulation
