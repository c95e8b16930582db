// Reducing elements of the type that the macro ELEMENT names, with the very bits of the host kernels in
// collectives/src/kernel.

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using i128 = __int128;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using u128 = unsigned __int128;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// The first source holds partial results rather than elements.
constexpr u32 FROM_PARTIALS = 1;
// The output gets partial results, unfinished.
constexpr u32 TO_PARTIALS = 2;
constexpr u32 VECTOR_BYTES = sizeof(uint4);

template <class To, class From> To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class T> T widen(T element) { return element; }
f32 widen(bf16 element) { return bit_cast<f32>(u32(element.bits) << 16); }
f32 widen(f16 element) {
    f32 partial;
    asm("cvt.f32.f16 %0, %1;" : "=f"(partial) : "h"(element.bits));
    return partial;
}

// NaNs must be canonical already.
template <class T> void narrow(T partial, T &element) { element = partial; }
void narrow(f32 partial, bf16 &element) {
    u32 bits = bit_cast<u32>(partial);
    element.bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
void narrow(f32 partial, f16 &element) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(partial));
    // The instruction's own NaN is 0x7fff.
    element.bits = partial != partial ? 0x7e00 : bits;
}

template <class T> T canonical(T value) { return value; }
f32 canonical(f32 value) { return value != value ? bit_cast<f32>(0x7fc00000u) : value; }
f64 canonical(f64 value) { return value != value ? bit_cast<f64>(0x7ff8ull << 48) : value; }

using Element = ELEMENT;
using Partial = decltype(widen(Element{}));
constexpr bool WIDENS = sizeof(Partial) != sizeof(Element);

template <int SIZE> struct Unsigned { using Type = u32; };
template <> struct Unsigned<8> { using Type = u64; };
template <> struct Unsigned<16> { using Type = u128; };
// Holds a partial result's bits. Arithmetic on it wraps, since it is never promoted to `int`.
using Word = Unsigned<sizeof(Partial)>::Type;

struct Operator {
    static constexpr bool DIVIDES = false;
    static constexpr bool BITWISE = false;
    static constexpr bool CHECKS = false;
};

#if FLOATING
struct Sum : Operator { static Partial apply(Partial a, Partial b) { return a + b; } };
struct Prod : Operator { static Partial apply(Partial a, Partial b) { return a * b; } };

struct Avg : Operator {
    static constexpr bool DIVIDES = true;

    // The next power of two. The sum of so many ranks is kept divided by it, so that it always fits.
    static Partial scale(u32 ranks) { return Partial(1u << (32 - __clz(ranks - 1))); }

    // Scaling down last keeps the least bits, and first the greatest.
    static Partial apply(Partial a, Partial b, Partial scale_of_a, Partial shrink) {
        Partial sum = a * scale_of_a + b;
        return sum - sum == 0 ? sum * shrink : a * (scale_of_a * shrink) + b * shrink;
    }
};
// The two choices differ only for zeros and NaNs, and there the union of their bits is -0 if either
// is -0, and NaN if either is NaN. The device's own minimum would drop a NaN.
struct Min : Operator {
    static Partial apply(Partial a, Partial b) {
        return bit_cast<Partial>(bit_cast<Word>(a < b ? a : b) | bit_cast<Word>(b < a ? b : a));
    }
};
struct Max : Operator { static Partial apply(Partial a, Partial b) { return -Min::apply(-a, -b); } };
#else
constexpr bool SIGNED = Partial(-1) < 0;
constexpr int BITS = 8 * sizeof(Partial);

struct WrappingSum : Operator { static Partial apply(Partial a, Partial b) { return Word(a) + Word(b); } };
struct WrappingProd : Operator { static Partial apply(Partial a, Partial b) { return Word(a) * Word(b); } };

struct Sum : WrappingSum {
    static constexpr bool CHECKS = true;

    static bool wraps(Partial a, Partial b, Partial sum) { return SIGNED ? ((a ^ sum) & (b ^ sum)) < 0 : sum < a; }
};

struct Prod : WrappingProd {
    static constexpr bool CHECKS = true;

    static bool wraps(Partial a, Partial b, Partial product) {
        if constexpr (BITS <= 32) {
            return u64(a) * u64(b) != u64(product);
        } else if constexpr (BITS == 64) {
            return SIGNED ? __mul64hi(a, b) != i64(product) >> 63 : __umul64hi(a, b) != 0;
        } else {
            u128 x = SIGNED && a < 0 ? -u128(a) : u128(a), y = SIGNED && b < 0 ? -u128(b) : u128(b);
            u64 x_high = x >> 64, y_high = y >> 64;
            // Unless both have high halves, this is the high half of the product, and its carry.
            u128 high = u128(x_high) * u64(y) + u128(y_high) * u64(x) + __umul64hi(x, y);
            u128 greatest = SIGNED ? (~u128(0) >> 1) + ((a ^ b) < 0) : ~u128(0);
            return (x_high != 0 && y_high != 0) || u64(high >> 64) != 0 || x * y > greatest;
        }
    }
};

struct Min : Operator { static Partial apply(Partial a, Partial b) { return a < b ? a : b; } };
struct Max : Operator { static Partial apply(Partial a, Partial b) { return a < b ? b : a; } };
struct Bitwise : Operator { static constexpr bool BITWISE = true; };
struct And : Bitwise { template <class T> static T apply(T a, T b) { return a & b; } };
struct Or : Bitwise { template <class T> static T apply(T a, T b) { return a | b; } };
struct Xor : Bitwise { template <class T> static T apply(T a, T b) { return a ^ b; } };
#endif

// These are assembly because the compiler splits some vector accesses into words.
uint4 load_vector(u64 address) {
    uint4 vector;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
                 : "l"(address));
    return vector;
}

void store_vector(u64 address, uint4 vector) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(address), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w));
}

// `N` neighbouring values, which move as whole vectors if they fill any.
template <class T, int N> struct Lanes {
    static constexpr int VECTORS = N * sizeof(T) / VECTOR_BYTES;
    T lane[N];

    static Lanes load(u64 array, u64 block) {
        u64 address = array + block * sizeof(Lanes);
        if constexpr (VECTORS == 0) {
            return *static_cast<Lanes *>(__cvta_global_to_generic(address));
        } else {
            Lanes<uint4, VECTORS> vectors;
            for (int i = 0; i < VECTORS; i++) vectors.lane[i] = load_vector(address + i * VECTOR_BYTES);
            return bit_cast<Lanes>(vectors);
        }
    }

    void store(u64 array, u64 block) const {
        u64 address = array + block * sizeof(Lanes);
        if constexpr (VECTORS == 0) {
            *static_cast<Lanes *>(__cvta_global_to_generic(address)) = *this;
        } else {
            auto vectors = bit_cast<Lanes<uint4, VECTORS>>(*this);
            for (int i = 0; i < VECTORS; i++) store_vector(address + i * VECTOR_BYTES, vectors.lane[i]);
        }
    }
};

template <int N> Lanes<Partial, N> load_widened(u64 array, u64 block) {
    auto elements = Lanes<Element, N>::load(array, block);
    Lanes<Partial, N> partials;
    for (int i = 0; i < N; i++) partials.lane[i] = widen(elements.lane[i]);
    return partials;
}

// `left` holds so many `ranks`, and `right` one. Returns whether a result has wrapped.
template <class Op, int N> bool merge(Op, Lanes<Partial, N> &left, Lanes<Partial, N> right, u32 ranks) {
    bool wraps = false;
    if constexpr (Op::CHECKS) {
        for (int i = 0; i < N; i++) {
            Partial result = Op::apply(left.lane[i], right.lane[i]);
            wraps |= Op::wraps(left.lane[i], right.lane[i], result);
            left.lane[i] = result;
        }
    } else if constexpr (Op::DIVIDES) {
        Partial of_left = Op::scale(ranks), shrink = 1 / Op::scale(ranks + 1);
        for (int i = 0; i < N; i++) left.lane[i] = Op::apply(left.lane[i], right.lane[i], of_left, shrink);
    } else if constexpr (Op::BITWISE && sizeof left == VECTOR_BYTES) {
        // Bit operators need not take a vector apart.
        auto a = bit_cast<Lanes<u32, 4>>(left), b = bit_cast<Lanes<u32, 4>>(right);
        for (int i = 0; i < 4; i++) a.lane[i] = Op::apply(a.lane[i], b.lane[i]);
        left = bit_cast<Lanes<Partial, N>>(a);
    } else {
        for (int i = 0; i < N; i++) left.lane[i] = Op::apply(left.lane[i], right.lane[i]);
    }
    return wraps;
}

template <class Op> bool divides(Op) { return Op::DIVIDES; }

// One reduction from left to right. `out` may equal any source of the same representation. Pointers must be
// aligned to their values. The first source holds the values of so many `ranks`.
template <class Op, class Sources> struct Fold {
    Op op;
    u64 out;
    const Sources &sources;
    u32 source_count;
    u32 flags;
    u32 ranks;

    // Reduces the elements from `block * N` on. It reads all of them before it writes any.
    template <int N> bool fold_block(u64 block) const {
        u32 source_count = this->source_count, flags = this->flags, ranks = this->ranks;
        // Hides that these never change, or the compiler would copy the loop for each of their cases.
        asm volatile("" : "+r"(source_count), "+r"(flags));
        auto partials = WIDENS && (flags & FROM_PARTIALS)
            ? Lanes<Partial, N>::load(sources[0], block)
            : load_widened<N>(sources[0], block);
        bool wraps = false;
#pragma unroll 1
        for (u32 source = 1; source < source_count; source++) {
            wraps |= merge(op, partials, load_widened<N>(sources[source], block), ranks++);
        }

        bool finishes = !(flags & TO_PARTIALS);
        bool averages = divides(op) && finishes;
        bool converts = WIDENS && (finishes || !(flags & FROM_PARTIALS));
#if FLOATING
        if (averages) {
            Partial divisor = Partial(ranks) / Avg::scale(ranks);
            for (int i = 0; i < N; i++) partials.lane[i] /= divisor;
        }
#endif
        // A mere copy keeps the bits of its NaNs.
        if (source_count > 1 || averages || converts) {
            for (int i = 0; i < N; i++) partials.lane[i] = canonical(partials.lane[i]);
        }

        if (WIDENS && finishes) {
            Lanes<Element, N> elements;
            for (int i = 0; i < N; i++) narrow(partials.lane[i], elements.lane[i]);
            elements.store(out, block);
        } else {
            partials.store(out, block);
        }
        return wraps;
    }

    // Does the share of one `thread` of so many. Returns whether a sum or a product of integers has wrapped.
    bool run(u64 count, u64 thread, u64 threads) const {
        constexpr int N = VECTOR_BYTES / sizeof(Element);
        bool wraps = false;
        u64 vectors = 0;
        if constexpr (N > 1) {
            if (thread >= count) return false;
            u64 address_bits = out;
#pragma unroll 1
            for (u32 source = 0; source < source_count; source++) address_bits |= sources[source];
            if (address_bits % VECTOR_BYTES == 0) vectors = count / N;
#pragma unroll 1
            for (u64 block = thread; block < vectors; block += threads) wraps |= fold_block<N>(block);
        }
#pragma unroll 1
        for (u64 index = vectors * N + thread; index < count; index += threads) wraps |= fold_block<1>(index);
        return wraps;
    }
};
