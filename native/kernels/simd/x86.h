// What AVX2 and AVX-512 share. See vector.h.
#pragma once

#include <immintrin.h>

namespace spectune {
namespace {

// One part of a `gather`: four lanes, counted in fours from the first.
//
// Single loads outrun the gather instruction on AMD's cores, and on Intel's with its security fix.
// They are volatile so that the indices are read from memory, and not taken out of a register.
SPECTUNE_INLINE inline __m128i gather_four(const uint32_t* table, const Words& indices, int part) {
    using TwoIndices = __attribute__((may_alias)) uint64_t;
    const auto* stored = reinterpret_cast<const volatile TwoIndices*>(&indices);
    const uint64_t low = stored[2 * part];
    const uint64_t high = stored[2 * part + 1];
    // Four words of the table are read at a time, placed so that the wanted one is in its lane. So
    // the three words before the table, and the three after it, must be readable.
    __m128i words = _mm_cvtsi32_si128(table[low & UINT32_MAX]);
    words = _mm_blend_epi32(words, load<__m128i>(table + (low >> 32) - 1), 2);
    words = _mm_blend_epi32(words, load<__m128i>(table + (high & UINT32_MAX) - 2), 4);
    return _mm_blend_epi32(words, load<__m128i>(table + (high >> 32) - 3), 8);
}

}  // namespace
}  // namespace spectune
