// The kernel that stands for a call on the program's own stream. Run `generate` after a change.
//
// It runs a collective with the same kernel of each peer, or else does the copies and reductions that the
// host posts. It only reads peers' memory, and each wait ends when the host releases its ticket.
// src/resident/layout.rs has the same numbers and structures, and explains them.

#include "reduction.cuh"

constexpr u32 MOST_RANKS = 32;
constexpr u32 MOST_BLOCKS = 32;
constexpr u32 MOST_SERVERS = 8;
constexpr u32 MOST_PARTS = 32;
constexpr u32 COMMANDS = 64;
constexpr u32 OVERFLOWS = 4096;
constexpr u64 SLOT = 248 << 10;
constexpr u32 TICKET_SHIFT = 24;
constexpr u64 END = (1 << TICKET_SHIFT) - 1;
constexpr u64 RUN = END - 1;

struct Command {
    u64 out, len, folds, count, sources[MOST_RANKS];
};

struct Control {
    u64 posted, gap[15];
    u64 progress[MOST_BLOCKS];
    u64 rings[MOST_RANKS];
    Command commands[COMMANDS];
    u64 overflows[OVERFLOWS];
};

struct Ring {
    u64 rings[MOST_RANKS];
    struct { u64 step, gap[15], sources[MOST_RANKS]; } blocks[MOST_BLOCKS];
    u8 slots[MOST_BLOCKS][2][SLOT];
};

struct Part {
    u64 input, output, len, first_block;
};

struct Launch {
    Control *control;
    Ring *ring;
    u64 ticket, chunk, share, identity[2];
    u32 is_mapped, is_last, op, rank, size, inputs, first, count, index, part_count;
    Part parts[MOST_PARTS];
};

enum : u32 { COPY, SUM, PROD, MIN, MAX, AVG, AND, OR, XOR, WRAPPING_SUM, WRAPPING_PROD };

struct AnyOperator { u32 code; };

bool divides(AnyOperator op) { return FLOATING && op.code == AVG; }

template <int N> bool merge(AnyOperator op, Lanes<Partial, N> &left, Lanes<Partial, N> right, u32 ranks) {
    // Or the compiler would copy the loop around this for each operator.
    asm volatile("" : "+r"(op.code));
    if (op.code == SUM || op.code == WRAPPING_SUM) return merge(Sum{}, left, right, ranks) && op.code == SUM;
    if (op.code == PROD || op.code == WRAPPING_PROD) return merge(Prod{}, left, right, ranks) && op.code == PROD;
    if (op.code == MIN) return merge(Min{}, left, right, ranks);
    if (op.code == MAX) return merge(Max{}, left, right, ranks);
#if FLOATING
    return merge(Avg{}, left, right, ranks);
#else
    if (op.code == AND) return merge(And{}, left, right, ranks);
    return op.code == OR ? merge(Or{}, left, right, ranks) : merge(Xor{}, left, right, ranks);
#endif
}

template <class T> T &at(u64 address) { return *static_cast<T *>(__cvta_global_to_generic(address)); }
u64 get(const u64 &word) { return at<u64>(u64(&word)); }
void set(u64 &word, u64 value) { at<u64>(u64(&word)) = value; }

u64 acquire(const u64 &word) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
    return value;
}

// Comes after all that the block has done.
void publish(u64 &word, u64 value) {
    __syncthreads();
    if (threadIdx.x == 0) asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(&word), "l"(value) : "memory");
}

// Work on `len` bytes, of which one `thread` of so many does its share.
struct Work {
    u64 out, len, thread, threads;

    void copy_from(u64 from) const {
        constexpr int IN_FLIGHT = 4;
        u64 address_bits = out | from, done = 0;
        if (address_bits % VECTOR_BYTES == 0) {
            u64 offset = thread * VECTOR_BYTES, stride = threads * VECTOR_BYTES;
            done = len - len % VECTOR_BYTES;
#pragma unroll 1
            for (; offset + (IN_FLIGHT - 1) * stride < done; offset += IN_FLIGHT * stride) {
                uint4 vectors[IN_FLIGHT];
                for (int i = 0; i < IN_FLIGHT; i++) vectors[i] = load_vector(from + offset + i * stride);
                for (int i = 0; i < IN_FLIGHT; i++) store_vector(out + offset + i * stride, vectors[i]);
            }
#pragma unroll 1
            for (; offset < done; offset += stride) store_vector(out + offset, load_vector(from + offset));
        } else if (address_bits % 4 == 0) {
            done = len - len % 4;
#pragma unroll 1
            for (u64 offset = thread * 4; offset < done; offset += threads * 4) at<u32>(out + offset) = at<u32>(from + offset);
        }
#pragma unroll 1
        for (u64 offset = done + thread; offset < len; offset += threads) at<u8>(out + offset) = at<u8>(from + offset);
    }
};

// The sources of a block's reduction, which lie in the device's own memory.
struct Sources {
    u64 *pointers;

    u64 operator[](u32 index) const { return get(pointers[index]); }
};

// What one block knows in either mode.
struct Block {
    const Launch &launch;
    Sources sources;
    // What `sources` are reduced to next, if there are any.
    Work work;
    u32 source_count;

    u64 stamp(u64 step) const { return launch.ticket << TICKET_SHIFT | step; }

    // Each thread that has a `word` waits until that is `least`. Returns false once the ticket is released.
    bool wait(const u64 *word, u64 least) const {
        bool is_released = false;
#pragma unroll 1
        for (u32 tries = 1; word && !is_released && acquire(*word) < least; tries++) {
            // That word is across the bus.
            if (tries % 32 == 0) is_released = acquire(launch.control->posted) >= stamp(END);
            __nanosleep(40);
        }
        return !__syncthreads_or(is_released);
    }
};

enum class Next { WORK, RUN, END };

// Follows the host's commands. A command begins once every block has done the one before.
struct Server {
    u64 step = 0;

    static u32 servers() { return min(gridDim.x, MOST_SERVERS); }

    void report(const Block &block) const {
        if (blockIdx.x < MOST_SERVERS) publish(block.launch.control->progress[blockIdx.x], block.stamp(step));
    }

    Next begin(Block &block) {
        Control *control = block.launch.control;
        bool serves = blockIdx.x < MOST_SERVERS;
        block.wait(threadIdx.x == 0 ? &control->posted : nullptr, block.stamp(serves ? step + 1 : RUN));
        u64 posted = threadIdx.x == 0 ? acquire(control->posted) : 0;
        if (__syncthreads_or(posted >= block.stamp(END))) return Next::END;
        if (__syncthreads_or(posted == block.stamp(RUN))) return Next::RUN;
        bool follows = step > 0 && threadIdx.x < servers();
        if (!block.wait(follows ? &control->progress[threadIdx.x] : nullptr, block.stamp(step))) return Next::END;

        const Command &command = control->commands[++step % COMMANDS];
        block.work = {get(command.out), get(command.len), blockIdx.x * blockDim.x + threadIdx.x, servers() * blockDim.x};
        block.source_count = get(command.folds) ? get(command.count) : 0;
        if (block.source_count == 0) block.work.copy_from(get(command.sources[0]));
        if (threadIdx.x < block.source_count) set(block.sources.pointers[threadIdx.x], get(command.sources[threadIdx.x]));
        return Next::WORK;
    }
};

// Runs a collective, a chunk at a time, with the same block of each peer.
//
// A step puts bytes in a slot, meets the peers, and reads theirs. The slots take turns, so one is written again
// only after a meeting to which every peer has come from reading it.
struct Runner {
    u64 step, start;
    u32 part;

    static u64 first_chunk(const Launch &launch, u32 part) {
        return (blockIdx.x - launch.parts[part].first_block) % MOST_BLOCKS * launch.chunk;
    }

    static Ring *ring_of(const Launch &launch, u32 rank) { return reinterpret_cast<Ring *>(get(launch.ring->rings[rank])); }
    static u64 slot(Ring *ring, u64 step) { return u64(ring->slots[blockIdx.x][step % 2]); }
    static Work on(u64 out, u64 len) { return {out, len, threadIdx.x, blockDim.x}; }
    u64 len(const Launch &launch) const { return min(launch.chunk, launch.parts[part].len - start); }
    u64 share_of(const Launch &launch, u32 rank) const { return min(launch.share, len(launch) - min(len(launch), rank * launch.share)); }

    bool meet(const Block &block) {
        const Launch &launch = block.launch;
        publish(launch.ring->blocks[blockIdx.x].step, ++step);
        return block.wait(threadIdx.x < launch.size ? &ring_of(launch, threadIdx.x)->blocks[blockIdx.x].step : nullptr, step);
    }

    Next begin(Block &block) {
        const Launch &launch = block.launch;
#pragma unroll 1
        while (start >= launch.parts[part].len) {
            if (++part >= launch.part_count) return Next::END;
            start = first_chunk(launch, part);
        }
        const Part &whole = launch.parts[part];
#pragma unroll 1
        for (u32 input = 0; input < launch.inputs; input++) {
            on(slot(launch.ring, step + 1) + input * launch.chunk, len(launch)).copy_from(whole.input + input * whole.len + start);
        }
        if (!meet(block)) return Next::END;

        block.source_count = launch.op == COPY ? 0 : launch.count;
        block.work = launch.share ? on(slot(launch.ring, step + 1), share_of(launch, launch.rank)) : on(whole.output + start, len(launch));
        if (threadIdx.x < block.source_count) {
            u64 offset = launch.index * launch.chunk + launch.rank * launch.share;
            set(block.sources.pointers[threadIdx.x], slot(ring_of(launch, threadIdx.x), step) + offset);
        }
        return Next::WORK;
    }

    bool end(const Block &block) {
        const Launch &launch = block.launch;
        const Part &whole = launch.parts[part];
        if (launch.share && !meet(block)) return false;
#pragma unroll 1
        for (u32 index = 0; (launch.share || launch.op == COPY) && index < launch.count; index++) {
            Work work = launch.share ? on(whole.output + start + index * launch.share, share_of(launch, index))
                                     : on(whole.output + start + index * whole.len, len(launch));
            work.copy_from(slot(ring_of(launch, launch.first + index), step) + launch.index * launch.chunk);
        }
        // The reduction of no ranks.
#pragma unroll 1
        for (u64 offset = threadIdx.x; launch.op != COPY && launch.count == 0 && whole.output && offset < len(launch); offset += blockDim.x) {
            at<u8>(whole.output + start + offset) = (offset % 16 < 8 ? launch.identity[0] : launch.identity[1]) >> offset % 8 * 8;
        }
        start += MOST_BLOCKS * launch.chunk;
        return true;
    }
};

extern "C" __global__ void __launch_bounds__(512, 1) resident(const __grid_constant__ Launch launch) {
    Block block{launch, {launch.ring->blocks[blockIdx.x].sources}};
    Server server;
    Runner runner{get(launch.ring->blocks[blockIdx.x].step), Runner::first_chunk(launch, 0), 0};
    bool serves = !launch.is_mapped;
    if (serves) server.report(block);
    // One loop for both modes, so that the reduction is compiled once.
#pragma unroll 1
    for (;;) {
        Next next = serves ? server.begin(block) : runner.begin(block);
        if (next == Next::END) break;
        if (next == Next::RUN && threadIdx.x < launch.size) set(launch.ring->rings[threadIdx.x], get(launch.control->rings[threadIdx.x]));
        __syncthreads();
        if (next == Next::RUN) {
            serves = false;
            continue;
        }
        Work &work = block.work;
        Fold<AnyOperator, Sources> fold{{launch.op}, work.out, block.sources, block.source_count, 0, 1};
        if (block.source_count > 0 && fold.run(work.len / sizeof(Element), work.thread, work.threads)) {
            set(launch.control->overflows[launch.ticket % OVERFLOWS], launch.ticket);
        }
        if (serves) {
            server.report(block);
        } else if (!runner.end(block)) {
            break;
        }
    }
    if (launch.is_last) publish(launch.control->progress[blockIdx.x], block.stamp(END));
}
