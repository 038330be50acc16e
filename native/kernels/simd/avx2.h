// AVX2, with or without AVX-VNNI. See vector.h.
#pragma once

#include "kernels/simd/x86.h"

namespace spectune {
namespace {

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Floats load_halves(const void* at) { return _mm256_cvtph_ps(load<__m128i>(at)); }

inline Words load_shorts(const void* at) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(at)); }

inline Words load_bytes(const void* at) {
    return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(at)));
}

inline Words look_up(const uint8_t* table, Words indices) {
    const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(table));
    return (Words)_mm256_shuffle_epi8(twice, (__m256i)indices);
}

SPECTUNE_INLINE inline Words gather(const uint32_t* table, const Words& indices) {
    return (Words)_mm256_set_m128i(gather_four(table, indices, 1), gather_four(table, indices, 0));
}

inline void store_totals(const Floats (&of)[4], float* totals) {
    const __m256 ab = _mm256_unpacklo_ps(of[0], of[1]) + _mm256_unpackhi_ps(of[0], of[1]);
    const __m256 cd = _mm256_unpacklo_ps(of[2], of[3]) + _mm256_unpackhi_ps(of[2], of[3]);
    const __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
    store(totals, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
}

inline int32_t largest(Ints of) {
    of = larger(of, (Ints)_mm256_permute2x128_si256((__m256i)of, (__m256i)of, 1));
    of = larger(of, (Ints)_mm256_shuffle_epi32((__m256i)of, 0x4e));
    return larger(of, (Ints)_mm256_shuffle_epi32((__m256i)of, 0xb1))[0];
}

inline void store_bytes(void* at, Ints ints) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)ints),
                                           _mm256_extracti128_si256((__m256i)ints, 1));
    store(at, _mm_packs_epi16(shorts, shorts)[0]);
}

#if SPECTUNE_DOT
inline Ints dot(Ints sum, Words weights, Words activations) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)activations);
}
#else
inline Shorts dot_pairs(Words weights, Words activations) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)activations);
}

inline Ints add_pairs(Shorts pairs) {
    return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}
#endif

}  // namespace
}  // namespace spectune
