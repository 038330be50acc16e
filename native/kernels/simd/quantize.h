// Activations as 8-bit integers, with a scale for each 32.
#pragma once

#include "kernels/isa.h"
#include "kernels/simd/vector.h"

namespace spectune {
namespace {

// Without a dot instruction, products are summed in 16 bits, which two of 255 * 127 would overflow.
// So activations are scaled to keep the sum of each pair within 128 too. That costs them about a
// third of a bit, and saves moving each weight's sign onto its activation.
template <class Format>
constexpr bool bounds_pairs = !has_dot && Format::bits > 4;

// The bits of non-negative floats sort as the floats do, with NaN last.
inline Ints magnitudes(Floats values) { return (Ints)values & INT32_MAX; }

template <class Format>
void quantize(const float* activations, int64_t columns, Group* group) {
    constexpr int vectors = group_size / lanes;
    constexpr float least_scale = 0x1p-120f;
    for (const float* x = activations; x < activations + columns; x += group_size, ++group) {
        Ints peaks = {};
        unroll<vectors>([&](int i) SPECTUNE_INLINE {
            const Floats values = load<Floats>(x + i * lanes);
            const Floats pairs = values + (Floats)((Longs)values >> 32);
            peaks = larger(peaks, magnitudes(values));
            if (bounds_pairs<Format>) peaks = larger(peaks, magnitudes(pairs));
        });
        const int32_t peak = largest(peaks);
        group->scale = load<float>(&peak) / 127;
        const Floats inverse = splat(group->scale < least_scale ? 0 : 127 / load<float>(&peak));
        Ints sums[Format::parts] = {};
        unroll<vectors>([&](int i) SPECTUNE_INLINE {
            const Ints ints = (Ints)fma(load<Floats>(x + i * lanes), inverse, splat(rounder)) -
                              (Ints)splat(rounder);
            store_bytes(group->words + i * lanes / 4, ints);
            sums[i * Format::parts / vectors] += ints;
        });
        unroll<Format::parts>([&](int part) SPECTUNE_INLINE {
            const uint32_t sum = total(sums[part]);
            if (Format::has_minimum) {
                group->sum = static_cast<int32_t>(-sum);
            } else {
                group->offsets[part] = -Format::zero * sum;
            }
        });
    }
}

}  // namespace
}  // namespace spectune
