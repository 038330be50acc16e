// Activations as 8-bit integers, with a scale for each 32.
#pragma once

#include "kernels/simd/formats/format.h"

namespace spectune {
namespace {

// What the arithmetic needs to know of a format. Formats of one shape share their loops.
//
// Without a dot instruction, the products of a run of words are summed in 16 bits. Those sums may
// wrap around on the way, since the run's offset brings them back, but they must end in range. So
// activations are scaled to make sure that they do. That costs the widest weights' activations
// about half a bit, and saves moving each weight's sign onto its activation.
template <int run_words_, int parts_, bool has_zero_, bool has_minimum_>
struct BasicShape {
    static constexpr int run_words = run_words_;
    static constexpr int parts = parts_;
    static constexpr bool has_zero = has_zero_;
    static constexpr bool has_minimum = has_minimum_;
    static constexpr int runs = group_words / run_words;
};

// The most that a format's byte can be from its zero.
template <class Source>
constexpr int reach = std::max(Source::zero, Source::top - Source::zero);

template <class Source>
constexpr int run_words_of() {
    if (has_dot || reach<Source> < 32) return group_words / Source::parts;
    return Source::type->bytes() > Source::type->weights ? 2 : 4;  // Q8_0 has no noise to hide in.
}

template <class Source>
using ShapeOf =
    BasicShape<run_words_of<Source>(), Source::parts, Source::zero != 0, Source::has_minimum>;

// One word's activations.
using Quad = float __attribute__((vector_size(16)));
using IntQuad = int32_t __attribute__((vector_size(16)));

// The bits of non-negative floats sort as the floats do, with NaN last.
inline Ints magnitudes(Floats values) { return (Ints)values & INT32_MAX; }

// The magnitude that a group's scale maps to 127.
template <class Source>
SPECTUNE_INLINE inline float peak_of(const float* activations) {
    // Two products are added with saturation, before any offset.
    constexpr bool bounds_pairs = !has_dot && 2 * 127 * Source::top > INT16_MAX;
    Ints peaks = {};
    unroll<group_size / lanes>([&](int i) SPECTUNE_INLINE {
        const Floats values = load<Floats>(activations + i * lanes);
        const Floats pairs = values + (Floats)((Longs)values >> 32);
        peaks = larger(peaks, magnitudes(values));
        if (bounds_pairs) peaks = larger(peaks, magnitudes(pairs));
    });
    const int32_t bits = largest(peaks);
    const float peak = load<float>(&bits);

    constexpr int run_words = ShapeOf<Source>::run_words;
    constexpr int most_in_run = INT16_MAX / reach<Source>;
    if (has_dot || 2 * run_words * 127 <= most_in_run) return peak;
    float heaviest = 0;
    for (int first = 0; first < group_words; first += run_words) {
        Quad sums = {};
        for (int i = first; i < first + run_words; ++i) {
            sums += (Quad)(load<IntQuad>(activations + 4 * i) & INT32_MAX);
        }
        heaviest = std::max({heaviest, sums[0] + sums[1], sums[2] + sums[3]});
    }
    // Rounding may add a half to each activation.
    return std::max(peak, heaviest * (127.f / (most_in_run - run_words)));
}

template <class Source>
void quantize(const float* activations, int64_t columns, void* slab) {
    using Shape = ShapeOf<Source>;
    constexpr float least_scale = 0x1p-120f;
    auto* group = static_cast<Group*>(slab);
    for (const float* x = activations; x < activations + columns; x += group_size, ++group) {
        const float peak = peak_of<Source>(x);
        group->scale = peak / 127;
        const Floats inverse = splat(group->scale < least_scale ? 0 : 127 / peak);
        IntQuad words[group_words];
        unroll<group_size / lanes>([&](int i) SPECTUNE_INLINE {
            const Floats rounded = fma(load<Floats>(x + i * lanes), inverse, splat(rounder));
            const Words ints = (Words)rounded - (Words)splat(rounder);
            store_bytes(group->words + i * lanes / 4, (Ints)ints);
            store(words + i * lanes / 4, ints);
        });
        unroll<Shape::runs>([&](int run) SPECTUNE_INLINE {
            IntQuad sums = {};
            for (int i = 0; i < Shape::run_words; ++i) sums += words[run * Shape::run_words + i];
            const uint32_t low = -(sums[0] + sums[1]);
            const uint32_t high = -(sums[2] + sums[3]);
            if constexpr (Shape::has_minimum) {
                static_assert(Shape::runs == Shape::parts && !Shape::has_zero);
                group->sums[run] = static_cast<int32_t>(low + high);
            } else if constexpr (has_dot) {
                group->offsets[run] = Source::zero * (low + high);
            } else {
                group->offsets[run] = (Source::zero * low & 0xffff) | Source::zero * high << 16;
            }
        });
    }
}

}  // namespace
}  // namespace spectune
