// A reduction kernel for each operator. Run `generate` after a change.
//
// Each computes out[i] = sources[0][i] op sources[1][i] op ... Grid and block are one-dimensional, and of
// any size. A sum or a product of integers that does not fit wraps, and sets the word at `overflow`.

#include "reduction.cuh"

struct Sources {
    u64 pointers[8];

    u64 operator[](u32 index) const { return pointers[index]; }
};

// Without __grid_constant__, each thread would copy the pointers in order to index them. The bound
// keeps registers few enough for the largest block.
#define KERNEL(name, Op)                                                                              \
    extern "C" __global__ void __launch_bounds__(1024, 1) name(                                       \
        u64 out, const __grid_constant__ Sources sources, u32 source_count, u64 count, u32 flags,     \
        u32 ranks, u64 overflow) {                                                                    \
        Fold<Op, Sources> fold{{}, out, sources, source_count, flags, ranks};                         \
        if (fold.run(count, u64(blockIdx.x) * blockDim.x + threadIdx.x, u64(gridDim.x) * blockDim.x)) \
            Lanes<u32, 1>{{1}}.store(overflow, 0);                                                    \
    }

KERNEL(fold_sum, Sum)
KERNEL(fold_prod, Prod)
KERNEL(fold_min, Min)
KERNEL(fold_max, Max)
#if FLOATING
KERNEL(fold_avg, Avg)
#else
KERNEL(fold_wrappingsum, WrappingSum)
KERNEL(fold_wrappingprod, WrappingProd)
KERNEL(fold_and, And)
KERNEL(fold_or, Or)
KERNEL(fold_xor, Xor)
#endif
