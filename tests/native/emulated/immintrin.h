// Stands in for the compiler's header, so that SIMDe runs AVX-512 and VNNI on a CPU with only AVX2.
#pragma once

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Some releases of it give this one four arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// Those that it lacks.
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

inline simde__m512 emulated_cvtph_ps(uint16_t mask, __m256i halves) {
    const __m256 parts[] = {_mm256_cvtph_ps(_mm256_extractf128_si256(halves, 0)),
                            _mm256_cvtph_ps(_mm256_extractf128_si256(halves, 1))};
    return simde_mm512_maskz_mov_ps(mask, simde_mm512_loadu_ps(parts));
}
#define _mm512_maskz_cvtph_ps emulated_cvtph_ps

// The kernels give these a mask of all lanes.
template <class Lane>
inline simde__m512i emulated_lanes(Lane lane) {
    uint32_t lanes[16];
    for (int at = 0; at < 16; ++at) lanes[at] = lane(at);
    return simde_mm512_loadu_si512(lanes);
}

inline simde__m512i emulated_cvtepu16_epi32(uint16_t, __m256i shorts) {
    return emulated_lanes([&](int at) { return ((__v16hu)shorts)[at]; });
}
#define _mm512_maskz_cvtepu16_epi32 emulated_cvtepu16_epi32

inline simde__m512i emulated_cvtepu8_epi32(uint16_t, __m128i bytes) {
    return emulated_lanes([&](int at) { return ((__v16qu)bytes)[at]; });
}
#define _mm512_maskz_cvtepu8_epi32 emulated_cvtepu8_epi32
