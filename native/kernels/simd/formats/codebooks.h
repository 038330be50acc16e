// Formats whose weights come four or eight at a time from a codebook, with signs of their own.
//
// A book gives ranks. With the sign as its fourth bit, a rank picks one of the format's `values`.
// In place of `word`, such a format has `index(entry)` for each of a group's `entries`, and
// `signs(i)`, which has those of word i at the fourth bit of each byte.
#pragma once

#include "kernels/codebooks.h"
#include "kernels/simd/formats/format.h"

namespace spectune {
namespace {

struct Coded : Format {
    static constexpr bool is_coded = true;

    // Word i's, from seven signs for its eight weights. The eighth makes the negatives even.
    SPECTUNE_INLINE static Words even_signs(Words seven, int i) {
        // The first product moves a sign to the top of each nibble, and the second adds them up.
        const Words spread = seven * opaque(0x01020408) & 0x88888888u;
        if (i % 2 == 0) return bits_of(spread, 3, 1, 3);
        const Words eighth = spread * opaque(0x11111111) & 0x80000000u;
        return bits_of(spread | eighth, 7, 1, 3);
    }

    SPECTUNE_INLINE static Floats odd(Words number) { return to_floats(2 * number + 1); }
};

struct IQ3_S : Coded {
    static constexpr const Type* type = type_named("iq3_s");
    static constexpr const uint32_t* book = codebooks.iq3_s;
    static constexpr int entries = 8;
    static constexpr int zero = 15;
    static constexpr int top = 30;
    static constexpr Values values = {
        zero, {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};

    SPECTUNE_INLINE Words index(int entry) const {
        return number(2 + 8 * group, 8 * entry, 8) | number(66, 8 * group + entry, 1, 8);
    }
    SPECTUNE_INLINE Words signs(int i) const { return bits_of(words(74 + 4 * group), i, 1, 3); }
    SPECTUNE_INLINE Floats scale(int) const { return halves(0) * odd(number(106, 4 * group, 4)); }
};

struct IQ3_XXS : Coded {
    static constexpr const Type* type = type_named("iq3_xxs");
    static constexpr const uint32_t* book = codebooks.iq3_xxs;
    static constexpr int entries = 8;
    static constexpr int zero = 31;
    static constexpr int top = 62;
    static constexpr Values values = {
        // Halved.
        zero,
        {2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31}};

    SPECTUNE_INLINE Words index(int entry) const { return number(2 + 8 * group, 8 * entry, 8); }
    SPECTUNE_INLINE Words signs(int i) const {
        return even_signs(number(66 + 4 * group, i / 2 * 7, 7), i);
    }
    SPECTUNE_INLINE Floats scale(int) const {
        return halves(0) / 2 * odd(number(66 + 4 * group, 28, 4));
    }
};

struct TwoBitCoded : Coded {
    static constexpr int entries = 4;
    static constexpr int zero = 43;
    static constexpr int top = 86;
    static constexpr Values values = {zero, {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43}};
};

struct IQ2_S : TwoBitCoded {
    static constexpr const Type* type = type_named("iq2_s");
    static constexpr const uint32_t* book = codebooks.iq2_s;
    static constexpr int parts = 2;

    SPECTUNE_INLINE Words index(int entry) const {
        return number(2 + 4 * group, 8 * entry, 8) | number(66, 8 * group + 2 * entry, 2, 8);
    }
    SPECTUNE_INLINE Words signs(int i) const { return bits_of(words(34 + 4 * group), i, 1, 3); }
    SPECTUNE_INLINE Floats scale(int part) const {
        return halves(0) / 8 * odd(number(74, 8 * group + 4 * part, 4));
    }
};

struct IQ2_XS : TwoBitCoded {
    static constexpr const Type* type = type_named("iq2_xs");
    static constexpr const uint32_t* book = codebooks.iq2_xs;
    static constexpr int parts = 2;

    SPECTUNE_INLINE Words index(int entry) const { return number(2 + 8 * group, 16 * entry, 9); }
    SPECTUNE_INLINE Words signs(int i) const {
        return even_signs(number(2 + 8 * group, i / 2 * 16 + 9, 7), i);
    }
    SPECTUNE_INLINE Floats scale(int part) const {
        return halves(0) / 8 * odd(number(66, 8 * group + 4 * part, 4));
    }
};

struct IQ2_XXS : TwoBitCoded {
    static constexpr const Type* type = type_named("iq2_xxs");
    static constexpr const uint32_t* book = codebooks.iq2_xxs;

    SPECTUNE_INLINE Words index(int entry) const { return number(2 + 8 * group, 8 * entry, 8); }
    SPECTUNE_INLINE Words signs(int i) const {
        return even_signs(number(6 + 8 * group, i / 2 * 7, 7), i);
    }
    SPECTUNE_INLINE Floats scale(int) const {
        return halves(0) / 8 * odd(number(6 + 8 * group, 28, 4));
    }
};

// A weight is -1, 0 or 1, and an eighth more or less. One sign says which, for many weights.
struct OneBitCoded : Coded {
    static constexpr const uint32_t* book = codebooks.iq1;
    static constexpr int entries = 4;
    static constexpr int zero = 9;
    static constexpr int top = 18;
    static constexpr Values values = {zero, {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7}};  // In eighths.
};

struct IQ1_S : OneBitCoded {
    static constexpr const Type* type = type_named("iq1_s");

    SPECTUNE_INLINE Words index(int entry) const {
        return number(2 + 4 * group, 8 * entry, 8) | number(34, 16 * group + 3 * entry, 3, 8);
    }
    SPECTUNE_INLINE Words signs(int) const { return -number(34, 16 * group + 15, 1) & 0x08080808u; }
    SPECTUNE_INLINE Floats scale(int) const {
        return halves(0) / 8 * odd(number(34, 16 * group + 12, 3));
    }
};

struct IQ1_M : OneBitCoded {
    static constexpr const Type* type = type_named("iq1_m");
    static constexpr int parts = 2;

    SPECTUNE_INLINE Words index(int entry) const {
        return number(4 * group, 8 * entry, 8) | number(32, 16 * group + 4 * entry, 3, 8);
    }
    SPECTUNE_INLINE Words signs(int i) const {
        return -number(32, 16 * group + i / 2 * 4 + 3, 1) & 0x08080808u;
    }
    SPECTUNE_INLINE Floats scale(int part) const {
        const int first_bit = group / 2 * 16 + group % 2 * 6 + 3 * part;
        return block_scale() / 8 * odd(number(48, first_bit, 3));
    }

    // It is a 16-bit float, whose nibbles fill the spare bits among the groups' scales.
    SPECTUNE_INLINE Floats block_scale() const {
        Words bits = {};
        for (int i = 0; i < 4; ++i) bits |= number(48, 16 * i + 12, 4, 4 * i);
        const auto narrowed = __builtin_convertvector(bits, Halves);
        return load_halves(&narrowed);
    }
};

}  // namespace
}  // namespace spectune
