// Formats whose weights are four bits, which pick one of sixteen values.
#pragma once

#include "kernels/simd/formats/format.h"

namespace spectune {
namespace {

struct NonLinear : Format {
    static constexpr int zero = signed_zero;
    static constexpr int top = zero + 113;
    static constexpr Values values = {
        zero, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
};

struct IQ4_NL : NonLinear {
    static constexpr const Type* type = type_named("iq4_nl");

    SPECTUNE_INLINE Words word(int i) const { return values.of(nibbles(*this, 2, i)); }
    Floats scale(int) const { return halves(0); }
};

struct IQ4_XS : NonLinear {
    static constexpr const Type* type = type_named("iq4_xs");

    SPECTUNE_INLINE Words word(int i) const { return values.of(nibbles(*this, 8 + 16 * group, i)); }
    SPECTUNE_INLINE Floats scale(int) const {
        const Words high = moved(shorts(2), 2 * group, 4) & 48;
        return halves(0) * to_floats((number(4, 4 * group, 4) | high) - 32);
    }
};

// Four-bit floats. The values are doubled, which makes them whole, and the scales are halved.
struct FourBitFloats : Format {
    static constexpr int zero = 12;
    static constexpr int top = 24;
    static constexpr Values values = {zero,
                                      {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
};

struct MXFP4 : FourBitFloats {
    static constexpr const Type* type = type_named("mxfp4");

    SPECTUNE_INLINE Words word(int i) const { return values.of(nibbles(*this, 1, i)); }
    // The scale is an exponent alone. The two least would be denormal, and are taken as zero.
    Floats scale(int) const { return (Floats)(larger((Ints)bytes(0) - 1, Ints{}) << 23); }
};

struct NVFP4 : FourBitFloats {
    static constexpr const Type* type = type_named("nvfp4");
    static constexpr int parts = 2;

    SPECTUNE_INLINE Words word(int i) const {
        const Words stored = words(4 + 16 * group + i / 4 * 8 + i % 2 * 4);
        return values.of(bits_of(stored, i % 4 / 2 * 4, 4));
    }
    SPECTUNE_INLINE Floats scale(int part) const {
        const Words byte = number(0, 16 * group + 8 * part, 8);
        return select(byte == e4m3_nan, Floats{}, e4m3_magnitude(byte) / 2);
    }
};

}  // namespace
}  // namespace spectune
