// Formats whose weights come four or eight at a time from a codebook, with signs of their own.
//
// A book gives ranks. With the sign as its fourth bit, a rank picks one of the format's `values`.
#pragma once

#include "kernels/codebooks.h"
#include "kernels/simd/formats/format.h"

namespace spectune {
namespace {

struct Coded : Format {
    static constexpr bool is_costly = true;

    // Word i's signs, from those of its eight weights, at the fourth bit of each byte.
    SPECTUNE_INLINE static Words spread(Words signs, int i) {
        return (signs >> i % 2 * 4 & 15) * 0x01020408u & 0x08080808u;
    }

    // Where only seven signs are stored, the eighth makes the count of negatives even.
    SPECTUNE_INLINE static Words completed(Words seven) {
        constexpr Values parity = {
            0, {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0}};
        return seven | parity.of((seven ^ seven >> 4) & 15);
    }

    // Word i's ranks, from a book whose entries have eight.
    SPECTUNE_INLINE static Words half_of(const uint32_t* book, Words index, int i) {
        return bits_of(gather(book, index), i % 2 * 4, 4);
    }

    SPECTUNE_INLINE static Floats odd(Words number) { return to_floats(2 * number + 1); }
};

struct IQ3_S : Coded {
    static constexpr const Type* type = type_named("iq3_s");
    static constexpr int zero = 15;
    static constexpr int top = 30;
    static constexpr Values values = {
        zero, {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};

    SPECTUNE_INLINE Words word(int i) const {
        const Words index = number(2 + 8 * group, 8 * i, 8) | number(66, 8 * group + i, 1) << 8;
        const Words signs = number(74 + 4 * group, i / 2 * 8, 8);
        return values.of(gather(codebooks.iq3_s, index) | spread(signs, i));
    }
    SPECTUNE_INLINE Floats scale(int) const { return halves(0) * odd(number(106, 4 * group, 4)); }
};

struct IQ3_XXS : Coded {
    static constexpr const Type* type = type_named("iq3_xxs");
    static constexpr int zero = 31;
    static constexpr int top = 62;
    static constexpr Values values = {
        // Halved.
        zero,
        {2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31}};

    SPECTUNE_INLINE Words word(int i) const {
        const Words index = number(2 + 8 * group, 8 * i, 8);
        const Words signs = completed(number(66 + 4 * group, i / 2 * 7, 7));
        return values.of(gather(codebooks.iq3_xxs, index) | spread(signs, i));
    }
    SPECTUNE_INLINE Floats scale(int) const {
        return halves(0) / 2 * odd(number(66 + 4 * group, 28, 4));
    }
};

struct TwoBitCoded : Coded {
    static constexpr int zero = 43;
    static constexpr int top = 86;
    static constexpr Values values = {zero, {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43}};
};

struct IQ2_S : TwoBitCoded {
    static constexpr const Type* type = type_named("iq2_s");
    static constexpr int parts = 2;

    SPECTUNE_INLINE Words word(int i) const {
        const Words high = number(66, 8 * group + i / 2 * 2, 2);
        const Words index = number(2 + 4 * group, i / 2 * 8, 8) | high << 8;
        const Words signs = number(34 + 4 * group, i / 2 * 8, 8);
        return values.of(half_of(codebooks.iq2_s, index, i) | spread(signs, i));
    }
    SPECTUNE_INLINE Floats scale(int part) const {
        return halves(0) / 8 * odd(number(74, 8 * group + 4 * part, 4));
    }
};

struct IQ2_XS : TwoBitCoded {
    static constexpr const Type* type = type_named("iq2_xs");
    static constexpr int parts = 2;

    SPECTUNE_INLINE Words word(int i) const {
        const Words index = number(2 + 8 * group, i / 2 * 16, 9);
        const Words signs = completed(number(2 + 8 * group, i / 2 * 16 + 9, 7));
        return values.of(half_of(codebooks.iq2_xs, index, i) | spread(signs, i));
    }
    SPECTUNE_INLINE Floats scale(int part) const {
        return halves(0) / 8 * odd(number(66, 8 * group + 4 * part, 4));
    }
};

struct IQ2_XXS : TwoBitCoded {
    static constexpr const Type* type = type_named("iq2_xxs");

    SPECTUNE_INLINE Words word(int i) const {
        const Words index = number(2 + 8 * group, i / 2 * 8, 8);
        const Words signs = completed(number(6 + 8 * group, i / 2 * 7, 7));
        return values.of(half_of(codebooks.iq2_xxs, index, i) | spread(signs, i));
    }
    SPECTUNE_INLINE Floats scale(int) const {
        return halves(0) / 8 * odd(number(6 + 8 * group, 28, 4));
    }
};

// A weight is -1, 0 or 1, and an eighth more or less. One sign says which, for many weights.
struct OneBitCoded : Coded {
    static constexpr int zero = 9;
    static constexpr int top = 18;
    static constexpr Values values = {zero, {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7}};  // In eighths.

    SPECTUNE_INLINE static Words weights(Words index, Words sign, int i) {
        return values.of(half_of(codebooks.iq1, index, i) | (-sign & 0x08080808u));
    }
};

struct IQ1_S : OneBitCoded {
    static constexpr const Type* type = type_named("iq1_s");

    SPECTUNE_INLINE Words word(int i) const {
        const Words high = number(34, 16 * group + i / 2 * 3, 3);
        const Words index = number(2 + 4 * group, i / 2 * 8, 8) | high << 8;
        return weights(index, number(34, 16 * group + 15, 1), i);
    }
    SPECTUNE_INLINE Floats scale(int) const {
        return halves(0) / 8 * odd(number(34, 16 * group + 12, 3));
    }
};

struct IQ1_M : OneBitCoded {
    static constexpr const Type* type = type_named("iq1_m");
    static constexpr int parts = 2;

    SPECTUNE_INLINE Words word(int i) const {
        const int high_at = 16 * group + i / 2 * 4;
        const Words index = number(4 * group, i / 2 * 8, 8) | number(32, high_at, 3) << 8;
        return weights(index, number(32, high_at + 3, 1), i);
    }
    SPECTUNE_INLINE Floats scale(int part) const {
        const int first_bit = group / 2 * 16 + group % 2 * 6 + 3 * part;
        return block_scale() / 8 * odd(number(48, first_bit, 3));
    }

    // It is a 16-bit float, whose nibbles fill the spare bits among the groups' scales.
    SPECTUNE_INLINE Floats block_scale() const {
        Words bits = {};
        for (int i = 0; i < 4; ++i) bits |= number(48, 16 * i + 12, 4) << 4 * i;
        const auto narrowed = __builtin_convertvector(bits, Halves);
        return load_halves(&narrowed);
    }
};

}  // namespace
}  // namespace spectune
