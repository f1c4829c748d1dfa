// The emulator's scheduler. Each CUDA thread of a launch is a fiber, and they take turns in a seeded random order.
#include "runtime.h"

#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

namespace emulation {
ThreadInfo* running;

namespace {
constexpr size_t STACK = 96 << 10, STATIC_BYTES = 48 << 10, GUARD = 1024;
constexpr int POISON = 0xFF;  // NaN in every float format

#ifdef __x86_64__  // swapcontext makes a system call, and takes twenty times as long.
using Context = void*;
extern "C" void emulation_switch(Context* from, Context* to);
asm(R"(.text
emulation_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax
    jmp *%rax)");
void prepare(Context& context, char* stack, size_t bytes, void (*start)()) {
    void** top = reinterpret_cast<void**>(stack + bytes) - 8;
    top[6] = reinterpret_cast<void*>(start), top[7] = nullptr, context = top;
}
#else
using Context = ucontext_t;
void emulation_switch(Context* from, Context* to) { swapcontext(from, to); }
void prepare(Context& context, char* stack, size_t bytes, void (*start)()) {
    getcontext(&context);
    context.uc_stack = {stack, 0, bytes};
    makecontext(&context, start, 0);
}
#endif

struct Block;
// One CUDA thread. `mask` to `result` hold its part in the barrier or warp collective at which it waits.
struct Fiber {
    ThreadInfo info;
    Context context;
    Block* block;
    char* stack;
    unsigned index, mask, phase;
    bool arrived, ended;
    Collective kind;
    int source;
    Word value, result;
    const char* waiting;
};
struct Warp { unsigned alive, waiting; };  // masks of lanes
struct Cluster {
    std::vector<Block*> blocks;
    std::vector<Fiber*> waiting;
    unsigned alive, arrived = 0, phase = 0;
};
struct Block {
    std::vector<Fiber> fibers;
    std::vector<Warp> warps;
    std::vector<Fiber*> ready, paused, waiting;
    std::shared_ptr<Cluster> cluster;
    char* shared;
    unsigned alive, votes = 0;
    bool started = false;
    ~Block() { free(shared); }
};

std::vector<char*> stacks;
size_t stacks_used;
std::vector<char*> free_stacks;
std::vector<std::unique_ptr<Block>> resident;
std::minstd_rand rng;
Context scheduler;
Fiber* current;
sigjmp_buf failure_jump;
char error_message[512];
void (*entry)(void**);
void** arguments;
Word launches, clock_ticks;
Word idle_yields;  // Yields since any thread made progress. Too many mean a deadlock.
unsigned static_used, dynamic_bytes;

void suspend(const char* why) {
    current->waiting = why;
    emulation_switch(&current->context, &scheduler);
}
void wake(Fiber* fiber) { fiber->block->ready.push_back(fiber), idle_yields = 0; }

// Each overload wakes the waiting threads if every live member of the block, cluster or warp has arrived.
void try_release(Block& block) {
    if (block.waiting.size() < block.alive) return;
    // Wake in thread order or its reverse, so that one warp gets far ahead of another and races show.
    std::sort(block.waiting.begin(), block.waiting.end());
    if (rng() & 64) std::reverse(block.waiting.begin(), block.waiting.end());
    for (Fiber* fiber : block.waiting) fiber->result = block.votes, wake(fiber);
    block.waiting.clear(), block.votes = 0;
}

void try_release(Cluster& cluster) {
    if (!cluster.arrived || cluster.arrived < cluster.alive) return;
    for (Fiber* fiber : cluster.waiting) wake(fiber);
    cluster.waiting.clear(), cluster.arrived = 0, cluster.phase++;
}

Word combine(Collective kind, Word total, const Fiber& other, unsigned lane) {
    const Word value = other.value;
    switch (kind) {
        case BALLOT: return total | Word(value != 0) << lane;
        case ADD: return total + value;
        case MIN: return std::min(total, value);
        case MAX: return std::max(total, value);
        case SIGNED_MIN: return std::min<long long>(total, value);
        case SIGNED_MAX: return std::max<long long>(total, value);
        case AND: return total & value;
        case OR: return total | value;
        default: return total ^ value;
    }
}

void try_release(Warp& warp, Fiber* lanes, unsigned mask) {
    const unsigned members = mask & warp.alive;
    if (!members || (members & warp.waiting) != members) return;
    const unsigned first = __builtin_ctz(members);
    const Collective kind = lanes[first].kind;
    Word total = kind == BALLOT ? Word(lanes[first].value != 0) << first : lanes[first].value;
    for (unsigned lane = first; lane < 32; lane++) {
        if (!(members >> lane & 1)) continue;
        if (lanes[lane].mask != mask) return;
        if (lanes[lane].kind != kind) fail("the lanes of a warp met in different operations");
        if (lane > first) total = combine(kind, total, lanes[lane], lane);
    }
    for (unsigned lane = first; lane < 32; lane++) {
        if (!(members >> lane & 1)) continue;
        Fiber& member = lanes[lane];
        member.result = kind == MATCH ? 0 : total;
        if (kind == SHUFFLE) member.result = members >> member.source & 1 ? lanes[member.source].value : ~0ull;
        for (unsigned other = 0; kind == MATCH && other < 32; other++)
            if (members >> other & 1 && lanes[other].value == member.value) member.result |= 1ull << other;
        wake(&member);
    }
    warp.waiting &= ~members;
}

// Runs the kernel. A thread that has returned no longer counts at barriers, which may complete them.
void start() {
    entry(arguments);
    Fiber& fiber = *current;
    Block& block = *fiber.block;
    Cluster& cluster = *block.cluster;
    Warp& warp = block.warps[fiber.index / 32];
    Fiber* lanes = &fiber - fiber.info.lane;
    warp.alive &= ~(1u << fiber.info.lane), block.alive--, cluster.alive--;
    cluster.arrived -= fiber.arrived && fiber.phase == cluster.phase;
    for (unsigned lane = 0; lane < 32; lane++)
        if (warp.waiting >> lane & 1) try_release(warp, lanes, lanes[lane].mask);
    try_release(block), try_release(cluster);
    fiber.ended = true, idle_yields = 0;
    suspend("the end");
}

char* new_stack() {
    if (!free_stacks.empty()) {
        char* stack = free_stacks.back();
        return free_stacks.pop_back(), stack;
    }
    if (stacks_used == stacks.size()) {
        const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
        void* stack = mmap(nullptr, STACK, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (stack == MAP_FAILED) fail("there is no memory for so many threads");
        stacks.push_back(static_cast<char*>(stack));
    }
    return stacks[stacks_used++];
}

uint3 unravel(Word flat, uint3 size) {
    return {unsigned(flat % size.x), unsigned(flat / size.x % size.y), unsigned(flat / size.x / size.y)};
}
Word volume(uint3 size) { return Word(size.x) * size.y * size.z; }

// Makes the blocks of one cluster resident. Without clusters, each block is a cluster of its own.
void add_cluster(uint3 cluster_index, uint3 grid, uint3 size, uint3 shape) {
    const unsigned threads = volume(size), blocks = volume(shape);
    auto cluster = std::make_shared<Cluster>();
    cluster->alive = threads * blocks;
    for (unsigned rank = 0; rank < blocks; rank++) {
        Block& block = *resident.emplace_back(new Block);
        const uint3 within = unravel(rank, shape);
        const uint3 index{cluster_index.x * shape.x + within.x, cluster_index.y * shape.y + within.y,
                          cluster_index.z * shape.z + within.z};
        block.cluster = cluster, block.alive = threads, cluster->blocks.push_back(&block);
        block.shared = static_cast<char*>(aligned_alloc(1024, (STATIC_BYTES + dynamic_bytes + GUARD + 1023) & -1024));
        block.fibers.resize(threads), block.warps.resize((threads + 31) / 32);
        for (unsigned thread = 0; thread < threads; thread++) {
            Fiber& fiber = block.fibers[thread];
            fiber.info = {unravel(thread, size), index, size, grid, thread % 32, rank, blocks, dynamic_bytes};
            fiber.block = &block, fiber.index = thread;
            block.warps[thread / 32].alive |= 1u << thread % 32, block.ready.push_back(&fiber);
        }
        if (rng() & 64) std::reverse(block.ready.begin(), block.ready.end());
    }
}

// Runs some of a block's threads, for a random number of turns.
void run(Block& block) {
    // Shared memory is poisoned when the block starts, so a write from another block that came too early is lost.
    if (!block.started) memset(block.shared, POISON, STATIC_BYTES + dynamic_bytes + GUARD), block.started = true;
    auto& ready = block.ready;
    ready.insert(ready.begin(), block.paused.begin(), block.paused.end()), block.paused.clear();
    for (Word burst = Word(16) << rng() % 14; burst && !ready.empty(); burst--) {
        const size_t window = rng() % 64 ? std::min<size_t>(ready.size(), 32) : ready.size();
        std::swap(ready.back(), ready[ready.size() - 1 - rng() % window]);
        current = ready.back(), running = &current->info, ready.pop_back();
        if (!current->stack) {  // Stack tops are staggered, or they would all map to one cache set.
            current->stack = new_stack();
            prepare(current->context, current->stack, STACK - current->index % 61 * 64, start);
        }
        emulation_switch(&scheduler, &current->context);
        if (current->ended) free_stacks.push_back(current->stack);
    }
    if (block.alive) return;
    for (size_t byte = 0; byte < GUARD; byte++)
        if (block.shared[STATIC_BYTES + dynamic_bytes + byte] != char(POISON))
            fail("a write went past the block's dynamic shared memory");
    memset(block.shared, POISON, STATIC_BYTES + dynamic_bytes);
}

[[noreturn]] void deadlock() {
    for (auto& block : resident)
        for (Fiber& fiber : block->fibers)
            if (!fiber.ended) running = &fiber.info, fail("deadlock at %s", fiber.waiting);
    fail("deadlock");
}

void schedule(uint3 grid, uint3 size, uint3 shape, Word max_resident) {
    const uint3 clusters{grid.x / shape.x, grid.y / shape.y, grid.z / shape.z};
    static std::vector<Word> pending;  // Static, since a failure jumps past destructors.
    static std::vector<Block*> runnable;
    pending.resize(volume(clusters));
    for (Word i = 0; i < pending.size(); i++) pending[i] = i;
    std::shuffle(pending.begin(), pending.end(), rng);
    for (;;) {
        const auto done = [](auto& block) { return !block->cluster->alive; };
        resident.erase(std::remove_if(resident.begin(), resident.end(), done), resident.end());
        for (; !pending.empty() && (resident.empty() || resident.size() + volume(shape) <= max_resident);
             pending.pop_back())
            add_cluster(unravel(pending.back(), clusters), grid, size, shape);
        if (resident.empty()) return;
        runnable.clear();
        for (auto& block : resident)
            if (!block->ready.empty() || !block->paused.empty()) runnable.push_back(block.get());
        if (runnable.empty() || idle_yields > 200000 + 64 * resident.size() * volume(size)) deadlock();
        run(*runnable[rng() % runnable.size()]);
    }
}

void on_fault(int signal, siginfo_t* info, void*) {
    fail(signal == SIGSEGV || signal == SIGBUS ? "illegal address %p" : "illegal instruction at %p", info->si_addr);
}
}  // namespace

void fail(const char* format, ...) {
    va_list values;
    va_start(values, format);
    const int length = vsnprintf(error_message, 400, format, values);
    va_end(values);
    if (running && length < 400)
        snprintf(error_message + length, 100, ", in thread (%u, %u, %u) of block (%u, %u, %u)", running->thread.x,
                 running->thread.y, running->thread.z, running->block.x, running->block.y, running->block.z);
    siglongjmp(failure_jump, 1);
}

void pause() { idle_yields++, current->block->paused.push_back(current), suspend("a spin-wait"); }
void progress() { idle_yields = 0; }
Word ticks() { return ++clock_ticks; }

int block_barrier(int vote) {
    Block& block = *current->block;
    block.votes += vote != 0, block.waiting.push_back(current), try_release(block);
    return suspend("__syncthreads"), current->result;
}

Word collective(unsigned mask, Collective kind, Word value, int source) {
    Fiber& fiber = *current;
    if (!(mask >> fiber.info.lane & 1)) fail("a lane is missing from its own mask");
    fiber.mask = mask, fiber.kind = kind, fiber.value = value, fiber.source = source;
    Warp& warp = fiber.block->warps[fiber.index / 32];
    const Word before = idle_yields;  // A collective is no progress, since a whole warp may be in a spin-wait.
    warp.waiting |= 1u << fiber.info.lane, try_release(warp, &fiber - fiber.info.lane, mask), idle_yields = before;
    return suspend("an operation of the warp"), fiber.result;
}

void cluster_arrive() {
    Cluster& cluster = *current->block->cluster;
    if (current->arrived) fail("two arrivals at the cluster's barrier without a wait");
    current->arrived = true, current->phase = cluster.phase, cluster.arrived++, try_release(cluster);
}

void cluster_wait() {
    Cluster& cluster = *current->block->cluster;
    if (!current->arrived) fail("a wait at the cluster's barrier without an arrival");
    if (current->phase == cluster.phase) cluster.waiting.push_back(current), suspend("the cluster's barrier");
    current->arrived = false;
}

char* static_shared(Slot& slot, unsigned bytes, unsigned alignment) {
    if (slot.launch != launches) {
        slot = {launches, (static_used + alignment - 1) / alignment * alignment};
        if ((static_used = slot.offset + bytes) > STATIC_BYTES) fail("over 48 KiB of static shared memory");
    }
    return current->block->shared + slot.offset;
}

char* dynamic_shared() { return current->block->shared + STATIC_BYTES; }

unsigned shared_offset(const void* address) {
    const size_t offset = static_cast<const char*>(address) - current->block->shared;
    if (offset > STATIC_BYTES + dynamic_bytes) fail("%p is not in this block's shared memory", address);
    return offset;
}

char* shared_address(unsigned offset, unsigned rank) {
    const auto& blocks = current->block->cluster->blocks;
    if (rank >= blocks.size()) fail("the cluster has no block of rank %u", rank);
    if (!blocks[rank]->alive) fail("the block of rank %u has ended, and its shared memory is gone", rank);
    return blocks[rank]->shared + offset;
}

// Runs one launch, and returns an error message or null. `sizes` are those of the grid, a block and a cluster.
extern "C" const char* emulation_launch(void (*kernel)(void**), void** values, const uint3* sizes,
                                        unsigned shared_bytes, Word max_resident, unsigned seed) {
    static char signal_stack[1 << 16];
    constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    struct sigaction action = {}, actions[4];
    stack_t stack = {}, old_stack;
    stack.ss_sp = signal_stack, stack.ss_size = sizeof signal_stack, sigaltstack(&stack, &old_stack);
    action.sa_sigaction = on_fault, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int i = 0; i < 4; i++) sigaction(SIGNALS[i], &action, &actions[i]);

    entry = kernel, arguments = values, dynamic_bytes = shared_bytes, launches++, rng.seed(seed);
    static_used = idle_yields = stacks_used = error_message[0] = 0, running = nullptr;
    if (!sigsetjmp(failure_jump, 1)) schedule(sizes[0], sizes[1], sizes[2], max_resident);
    resident.clear(), free_stacks.clear();

    for (int i = 0; i < 4; i++) sigaction(SIGNALS[i], &actions[i], nullptr);
    sigaltstack(&old_stack, nullptr);
    return error_message[0] ? error_message : nullptr;
}
}  // namespace emulation

// The handlers for -fsanitize=alignment,signed-integer-overflow,bounds, which fail the launch.
struct Site { const char* file; unsigned line; };
#define HANDLER(name, what) \
    extern "C" void __ubsan_handle_##name(Site* site) { emulation::fail(what " at %s:%u", site->file, site->line); }
HANDLER(type_mismatch_v1, "misaligned address")
HANDLER(out_of_bounds, "index out of bounds")
HANDLER(add_overflow, "signed overflow")
HANDLER(sub_overflow, "signed overflow")
HANDLER(mul_overflow, "signed overflow")
HANDLER(negate_overflow, "signed overflow")
HANDLER(divrem_overflow, "signed overflow")
