// AVX-512, with or without VNNI. See vector.h.
#pragma once

#include "kernels/simd/x86.h"

namespace spectune {
namespace {

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// The masked forms here compile to the plain ones, about whose headers GCC 12 warns.
constexpr uint16_t all_lanes = 0xffff;

inline Floats load_halves(const void* at) {
    return _mm512_maskz_cvtph_ps(all_lanes, load<__m256i>(at));
}

inline Words load_shorts(const void* at) {
    return (Words)_mm512_maskz_cvtepu16_epi32(all_lanes, load<__m256i>(at));
}

inline Words load_bytes(const void* at) {
    return (Words)_mm512_maskz_cvtepu8_epi32(all_lanes, load<__m128i>(at));
}

inline Words look_up(const uint8_t* table, Words indices) {
    const __m512i repeated = _mm512_maskz_broadcast_i32x4(all_lanes, load<__m128i>(table));
    return (Words)_mm512_shuffle_epi8(repeated, (__m512i)indices);
}

SPECTUNE_INLINE inline Words gather(const uint32_t* table, const Words& indices) {
    __m512i words = _mm512_maskz_broadcast_i32x4(all_lanes, gather_four(table, indices, 0));
    words = _mm512_maskz_inserti32x4(all_lanes, words, gather_four(table, indices, 1), 1);
    words = _mm512_maskz_inserti32x4(all_lanes, words, gather_four(table, indices, 2), 2);
    return (Words)_mm512_maskz_inserti32x4(all_lanes, words, gather_four(table, indices, 3), 3);
}

inline void store_totals(const Floats (&of)[4], float* totals) {
    const auto fold = [](Floats a, Floats b) -> Floats {
        return _mm512_maskz_unpacklo_ps(all_lanes, a, b) +
               _mm512_maskz_unpackhi_ps(all_lanes, a, b);
    };
    const Floats ab = fold(of[0], of[1]), cd = fold(of[2], of[3]);
    const Floats all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    const __m256 half = load<__m256>(&all) + load<__m256>((const char*)&all + sizeof(__m256));
    store(totals, _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1));
}

inline int32_t largest(Ints of) {
    // Turns the vector by so many lanes.
    const auto turned = [&](int by) {
        const Ints places = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        return (Ints)_mm512_maskz_permutexvar_epi32(all_lanes, (__m512i)(places + by), (__m512i)of);
    };
    for (int by : {8, 4, 2, 1}) of = larger(of, turned(by));
    return of[0];
}

inline void store_bytes(void* at, Ints ints) {
    store(at, _mm512_maskz_cvtsepi32_epi8(all_lanes, (__m512i)ints));
}

#if SPECTUNE_DOT
inline Ints dot(Ints sum, Words weights, Words activations) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)activations);
}
#else
inline Shorts dot_pairs(Words weights, Words activations) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)activations);
}

inline Ints add_pairs(Shorts pairs) {
    return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
}
#endif

}  // namespace
}  // namespace spectune
