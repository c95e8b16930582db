// Copies between a halo's packed buffer and its array. Run `generate` after a change.
//
// The element i of `packed` comes from, or goes to, the element indices[i] of `array`. Grid and block
// are one-dimensional, and of any size.

using u64 = unsigned long long;

template <class Word> void copy(char *to, const char *from, u64 size) {
#pragma unroll 1
    for (u64 offset = 0; offset < size; offset += sizeof(Word)) {
        *reinterpret_cast<Word *>(to + offset) = *reinterpret_cast<const Word *>(from + offset);
    }
}

extern "C" __global__ void pack(char *array, char *packed, const u64 *indices, u64 count, u64 size, u64 unpacks) {
    u64 threads = u64(gridDim.x) * blockDim.x;
    u64 address_bits = u64(array) | u64(packed) | size;
#pragma unroll 1
    for (u64 place = u64(blockIdx.x) * blockDim.x + threadIdx.x; place < count; place += threads) {
        char *in_array = array + indices[place] * size, *in_packed = packed + place * size;
        char *to = unpacks ? in_array : in_packed, *from = unpacks ? in_packed : in_array;
        if (address_bits % 8 == 0) {
            copy<u64>(to, from, size);
        } else if (address_bits % 4 == 0) {
            copy<unsigned>(to, from, size);
        } else {
            copy<unsigned char>(to, from, size);
        }
    }
}
