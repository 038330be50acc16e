// Each quantisation, as a way to read a panel's block as vectors of bytes and their scales.
//
// A weight is scale * (byte - zero), or scale * byte - minimum where the format has minimums.
// `bits` bounds the bytes, and `parts` is how many scales a group of 32 weights has. Word i of a
// group is its weights 4i to 4i + 3.
#pragma once

#include "kernels/isa.h"
#include "kernels/simd/vector.h"

namespace spectune {
namespace {

constexpr int group_words = group_size / 4;
constexpr int panel_vectors = panel_rows / lanes;

// One group of `lanes` neighbouring rows. Offsets are those of the fields in ggml's own block.
struct Fields {
    const uint8_t* start;
    size_t first_row;
    size_t group;

    Words words(size_t at) const { return load<Words>(start + at * panel_rows + first_row * 4); }
    Floats halves(size_t at) const { return load_halves(start + at * panel_rows + first_row * 2); }
};

// `count` bits of every byte, moved from bit `from` to bit `to`.
SPECTUNE_INLINE inline Words bits_of(Words words, int from, int count, int to = 0) {
    const Words moved = from >= to ? words >> (from - to) : words << (to - from);
    return moved & (((1u << count) - 1) << to) * 0x01010101u;
}

struct Q8_0 : Fields {
    static constexpr Block block = block_of(Type::q8_0);
    static constexpr int bits = 8, zero = q8_0_zero, parts = 1;
    static constexpr bool has_minimum = false;

    Words word(int i) const { return words(2 + 4 * i); }
    Floats scale(int) const { return halves(0); }
};

template <int width>
struct Q4_0_or_Q5_0 : Fields {
    static constexpr Block block = block_of(width == 4 ? Type::q4_0 : Type::q5_0);
    static constexpr int bits = width, zero = 1 << (width - 1), parts = 1;
    static constexpr bool has_minimum = false;

    SPECTUNE_INLINE Words word(int i) const {
        const Words low = bits_of(words((width == 4 ? 2 : 6) + i % 4 * 4), i / 4 * 4, 4);
        return width == 4 ? low : low | bits_of(words(2), i, 1, 4);
    }
    Floats scale(int) const { return halves(0); }
};

template <int width>
struct Q4_K_or_Q5_K : Fields {
    static constexpr Block block = block_of(width == 4 ? Type::q4_k : Type::q5_k);
    static constexpr int bits = width, zero = 0, parts = 1;
    static constexpr bool has_minimum = true;

    SPECTUNE_INLINE Words word(int i) const {
        const size_t nibbles_at = (width == 4 ? 16 : 48) + group / 2 * 32;
        const Words low = bits_of(words(nibbles_at + 4 * i), group % 2 * 4, 4);
        return width == 4 ? low : low | bits_of(words(16 + 4 * i), group, 1, 4);
    }
    SPECTUNE_INLINE Floats scale(int) const { return halves(0) * six_bits(0); }
    SPECTUNE_INLINE Floats minimum() const { return halves(2) * six_bits(1); }

    // Three words hold eight scales (kind 0) and eight minimums (kind 1). Four of each fill the low
    // bits of one word's bytes. The others take its top bits, and a nibble of the third word.
    SPECTUNE_INLINE Floats six_bits(int kind) const {
        const Words own = words(4 + 4 * kind);
        const Words four =
            group < 4 ? own : bits_of(words(12), 4 * kind, 4) | bits_of(own, 6, 2, 4);
        return to_floats((Ints)(four >> group % 4 * 8 & 63));
    }
};

struct Q6_K : Fields {
    static constexpr Block block = block_of(Type::q6_k);
    static constexpr int bits = 6, zero = 32, parts = 2;
    static constexpr bool has_minimum = false;

    SPECTUNE_INLINE Words word(int i) const {
        const size_t half = group / 4, quarter = group % 4;
        return bits_of(words(half * 64 + quarter % 2 * 32 + 4 * i), quarter / 2 * 4, 4) |
               bits_of(words(128 + half * 32 + 4 * i), 2 * quarter, 2, 4);
    }
    SPECTUNE_INLINE Floats scale(int part) const {
        const Words top = words(192 + group / 2 * 4) << (24 - group % 2 * 16 - 8 * part);
        return halves(208) * to_floats((Ints)top >> 24);
    }
};

// A group with the work of reading it done, for many tokens to use.
struct UnpackedGroup {
    Words words[group_words][panel_vectors];
    Floats scales[2][panel_vectors];  // The second is the minimum, where there is one.
};

template <class Format>
struct Unpacked : Fields {
    static constexpr Block block = {group_size, sizeof(UnpackedGroup) / panel_rows, 0, 0};
    static constexpr int bits = Format::bits, zero = Format::zero, parts = Format::parts;
    static constexpr bool has_minimum = Format::has_minimum;

    Words word(int i) const { return words(4 * i); }
    Floats scale(int part) const { return (Floats)words(group_size + 4 * part); }
    Floats minimum() const { return scale(1); }
};

}  // namespace
}  // namespace spectune
