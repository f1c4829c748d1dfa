// What a kernel's library and the scheduler share.
#pragma once

struct uint3 { unsigned x, y, z; };

namespace emulation {
using Word = unsigned long long;
enum Collective { SHUFFLE, BALLOT, ADD, MIN, MAX, SIGNED_MIN, SIGNED_MAX, AND, OR, XOR, MATCH };

struct Place {
    uint3 thread, block, block_size, grid_size;
    unsigned lane, rank, cluster_size, dynamic_bytes;
};
extern Place* here;

[[noreturn]] void fail(const char* format, ...);
void pause();     // Lets other threads run.
void progress();  // Something has changed that a spinning thread may be waiting for.
Word ticks();
int block_barrier(int vote);  // Gives the number of votes.
Word collective(unsigned mask, Collective kind, Word value, int source);
void cluster_arrive();
void cluster_wait();

struct Slot { Word launch; unsigned offset; };
char* static_shared(Slot& slot, unsigned bytes, unsigned alignment);
char* dynamic_shared();
unsigned shared_offset(const void* address);
char* shared_address(unsigned offset, unsigned rank);
}  // namespace emulation
