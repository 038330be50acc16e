// Formats whose weights are small integers, evenly spaced.
#pragma once

#include "kernels/simd/formats/format.h"

namespace spectune {
namespace {

struct Q8_0 : Format {
    static constexpr const Type* type = type_named("q8_0");
    static constexpr int top = signed_zero + 127;
    static constexpr int zero = signed_zero;

    Words word(int i) const { return words(2 + 4 * i); }
    Floats scale(int) const { return halves(0); }
};

struct Q5_0 : Format {
    static constexpr const Type* type = type_named("q5_0");
    static constexpr int top = 31;
    static constexpr int zero = 16;

    SPECTUNE_INLINE Words word(int i) const {
        return nibbles(*this, 6, i) | bits_of(words(2), i, 1, 4);
    }
    Floats scale(int) const { return halves(0); }
};

struct Q5_1 : Format {
    static constexpr const Type* type = type_named("q5_1");
    static constexpr int top = 31;
    static constexpr bool has_minimum = true;

    SPECTUNE_INLINE Words word(int i) const {
        return nibbles(*this, 8, i) | bits_of(words(4), i, 1, 4);
    }
    Floats scale(int) const { return halves(0); }
    Floats minimum(int) const { return -halves(2); }
};

struct Q4_0 : Format {
    static constexpr const Type* type = type_named("q4_0");
    static constexpr int top = 15;
    static constexpr int zero = 8;

    SPECTUNE_INLINE Words word(int i) const { return nibbles(*this, 2, i); }
    Floats scale(int) const { return halves(0); }
};

struct Q4_1 : Format {
    static constexpr const Type* type = type_named("q4_1");
    static constexpr int top = 15;
    static constexpr bool has_minimum = true;

    SPECTUNE_INLINE Words word(int i) const { return nibbles(*this, 4, i); }
    Floats scale(int) const { return halves(0); }
    Floats minimum(int) const { return -halves(2); }
};

struct Q2_0 : Format {
    static constexpr const Type* type = type_named("q2_0");
    static constexpr int top = 3;
    static constexpr int zero = 1;

    SPECTUNE_INLINE Words word(int i) const {
        return bits_of(words(2 + 8 * group + i / 4 * 4), i % 4 * 2, 2);
    }
    Floats scale(int) const { return halves(0); }
};

struct Q1_0 : Format {
    static constexpr const Type* type = type_named("q1_0");
    static constexpr int top = 2;
    static constexpr int zero = 1;

    SPECTUNE_INLINE Words word(int i) const { return bits_of(words(2 + 4 * group), i, 1, 1); }
    Floats scale(int) const { return halves(0); }
};

// Word i of a group, where each 32 bytes hold two bits of every weight of four groups.
SPECTUNE_INLINE inline Words bit_pairs(const Format& format, size_t at, int i, int to = 0) {
    return bits_of(format.words(at + format.group / 4 * 32 + 4 * i), format.group % 4 * 2, 2, to);
}

struct Q6_K : Format {
    static constexpr const Type* type = type_named("q6_K");
    static constexpr int top = 63;
    static constexpr int zero = 32;
    static constexpr int parts = 2;

    SPECTUNE_INLINE Words word(int i) const {
        const Words low = words(group / 4 * 64 + group % 2 * 32 + 4 * i);
        return bits_of(low, group % 4 / 2 * 4, 4) | bit_pairs(*this, 128, i, 4);
    }
    SPECTUNE_INLINE Floats scale(int part) const {
        const Words in_top_byte = words(192 + group / 2 * 4) << (24 - group % 2 * 16 - 8 * part);
        return halves(208) * to_floats((Ints)in_top_byte >> 24);
    }
};

struct SixBitScales : Format {
    static constexpr bool has_minimum = true;

    SPECTUNE_INLINE Floats scale(int) const { return halves(0) * six_bits(0); }
    SPECTUNE_INLINE Floats minimum(int) const { return halves(2) * six_bits(1); }

    // Three words hold eight scales (kind 0) and eight minimums (kind 1). Four of each fill the low
    // bits of one word's bytes. The others take its top bits, and a nibble of the third word.
    SPECTUNE_INLINE Floats six_bits(int kind) const {
        const Words first = words(4 + 4 * kind);
        const Words four =
            group < 4 ? first : bits_of(words(12), 4 * kind, 4) | bits_of(first, 6, 2, 4);
        return to_floats(four >> group % 4 * 8 & 63);
    }

    SPECTUNE_INLINE Words low_bits(size_t at, int i) const {
        return bits_of(words(at + group / 2 * 32 + 4 * i), group % 2 * 4, 4);
    }
};

struct Q5_K : SixBitScales {
    static constexpr const Type* type = type_named("q5_K");
    static constexpr int top = 31;

    SPECTUNE_INLINE Words word(int i) const {
        return low_bits(48, i) | bits_of(words(16 + 4 * i), group, 1, 4);
    }
};

struct Q4_K : SixBitScales {
    static constexpr const Type* type = type_named("q4_K");
    static constexpr int top = 15;

    SPECTUNE_INLINE Words word(int i) const { return low_bits(16, i); }
};

struct Q3_K : Format {
    static constexpr const Type* type = type_named("q3_K");
    static constexpr int top = 7;
    static constexpr int zero = 4;
    static constexpr int parts = 2;

    SPECTUNE_INLINE Words word(int i) const {
        return bit_pairs(*this, 32, i) | bits_of(words(4 * i), group, 1, 2);
    }
    SPECTUNE_INLINE Floats scale(int part) const {
        const int four = group / 2;  // Four scales at a time are put together, one to a byte.
        const Words low = bits_of(words(96 + four % 2 * 4), four / 2 * 4, 4);
        const Words scales = low | bits_of(words(104), 2 * four, 2, 4);
        return halves(108) * to_floats((scales >> (group % 2 * 16 + 8 * part) & 63) - 32);
    }
};

struct Q2_K : Format {
    static constexpr const Type* type = type_named("q2_K");
    static constexpr int top = 3;
    static constexpr int parts = 2;
    static constexpr bool has_minimum = true;

    SPECTUNE_INLINE Words word(int i) const { return bit_pairs(*this, 16, i); }
    SPECTUNE_INLINE Floats scale(int part) const {
        return halves(80) * to_floats(number(0, 16 * group + 8 * part, 4));
    }
    SPECTUNE_INLINE Floats minimum(int part) const {
        return halves(82) * to_floats(number(0, 16 * group + 8 * part + 4, 4));
    }
};

struct TQ2_0 : Format {
    static constexpr const Type* type = type_named("tq2_0");
    static constexpr int top = 3;
    static constexpr int zero = 1;

    SPECTUNE_INLINE Words word(int i) const { return bit_pairs(*this, 0, i); }
    Floats scale(int) const { return halves(64); }
};

// A byte is a fraction of 256, whose digits in base 3 are weights. There are runs of 32, 16 and 4
// bytes, and each gives all of its first digits before its second.
struct TQ1_0 : Format {
    static constexpr const Type* type = type_named("tq1_0");
    static constexpr int top = 2;
    static constexpr int zero = 1;

    SPECTUNE_INLINE Words word(int i) const {
        const int at = group * group_words + i;
        if (at < 40) return digits(words(at % 8 * 4), at / 8);
        if (at < 60) return digits(words(32 + at % 4 * 4), (at - 40) / 4);
        return digits(words(48), at - 60);
    }
    Floats scale(int) const { return halves(52); }

    SPECTUNE_INLINE static Words digits(Words fractions, int place) {
        Bytes rest = (Bytes)fractions;
        for (int i = 0; i < place; ++i) rest += rest + rest;
        const auto centred = (SignedBytes)(rest ^ 128);
        return (Words)(-(centred > 85 - 128) - (centred > 170 - 128));
    }
};

}  // namespace
}  // namespace spectune
