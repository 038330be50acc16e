// The inner loops of attention. None lets a row's result depend on the rows or cells beside it.
#pragma once

#include "kernels/isa.h"
#include "kernels/simd/vector.h"

namespace spectune {
namespace {

// With four vectors for each, this many rows' sums fill the registers.
constexpr int rows_together = lanes == 8 ? 3 : 4;

void widen(const void* halves, float* floats, int64_t count) {
    const auto* from = static_cast<const uint16_t*>(halves);
    int64_t at = 0;
    for (; at + lanes <= count; at += lanes) store(floats + at, load_halves(from + at));
    if (at == count) return;
    uint16_t rest[lanes] = {};
    std::memcpy(rest, from + at, (count - at) * sizeof *rest);
    store(floats + at, load_halves(rest));
}

void score(const float* queries, int rows, const float* keys, int size, float* scores,
           int64_t stride) {
    in_tiles<rows_together>(rows, [&](int row, auto count) SPECTUNE_INLINE {
        for (int cell = 0; cell < chunk_cells; cell += 4) {
            Floats sums[count][4] = {};
            for (int at = 0; at < size; at += lanes) {
                unroll<4 * count>([&](int step) SPECTUNE_INLINE {
                    const int c = step / count, r = step % count;
                    sums[r][c] = fma(load<Floats>(queries + (row + r) * size + at),
                                     load<Floats>(keys + (cell + c) * size + at), sums[r][c]);
                });
            }
            unroll<count>([&](int r) SPECTUNE_INLINE {
                store_totals(sums[r], scores + (row + r) * stride + cell);
            });
        }
    });
}

// For x up to 0. What could add nothing to a sum that includes exp(0) becomes 0, not a denormal.
inline Floats exp(Floats x) {
    constexpr float log2_e = 1.44269504f, ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    constexpr float least = -50;
    const Floats rounded = fma(x, splat(log2_e), splat(rounder)), power = rounded - rounder;
    const Floats rest = fma(power, splat(-ln2_low), fma(power, splat(-ln2_high), x));
    Floats series = splat(1.f / 720);
    for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
        series = fma(series, rest, splat(term));
    }
    const Floats two_to_power = (Floats)(((Words)rounded + 127) << 23);
    return select(x < least, Floats{}, series * two_to_power);
}

Softened soften(float* scores, const uint16_t* mask, int64_t count) {
    const Floats hidden = splat(-__builtin_inff());
    Floats peaks = splat(-__FLT_MAX__);
    for (int64_t at = 0; at < count; at += lanes) {
        const Floats bias = load_halves(mask + at);
        const Floats score = select(bias == hidden, hidden, load<Floats>(scores + at) + bias);
        peaks = select(score > peaks, score, peaks);
        store(scores + at, score);
    }
    float peak = peaks[0];
    for (int lane = 1; lane < lanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;

    // The total is in fixed point, so it does not matter which lane a cell falls in.
    constexpr float unit = 0x1p27f;
    static_assert(chunk_cells / lanes * unit < 0x1p31f);
    const auto fixed = [](Floats weights) {
        return __builtin_convertvector(fma(weights, splat(unit), splat(0.5f)), Ints);
    };
    int64_t totals[lanes] = {};
    for (float* chunk = scores; chunk < scores + count; chunk += chunk_cells) {
        Ints sums = {};
        for (float* at = chunk; at < chunk + chunk_cells; at += lanes) {
            const Floats weights = exp(load<Floats>(at) - peak);
            store(at, weights);
            sums += fixed(weights);
        }
        for (int lane = 0; lane < lanes; ++lane) totals[lane] += sums[lane];
    }
    int64_t total = 0;
    for (int64_t of_lane : totals) total += of_lane;
    return {peak, static_cast<float>(total) / unit};
}

void blend(const float* weights, int64_t stride, int rows, const float* values, int size,
           float* out) {
    in_tiles<rows_together>(rows, [&](int row, auto count) SPECTUNE_INLINE {
        for (int at = 0; at < size; at += 4 * lanes) {
            Floats sums[count][4];
            const auto for_each_sum = [&](auto body) SPECTUNE_INLINE {
                unroll<4 * count>([&](int i) SPECTUNE_INLINE {
                    body(sums[i % count][i / count], row + i % count, at + i / count * lanes);
                });
            };
            for_each_sum([&](Floats& sum, int r, int column)
                             SPECTUNE_INLINE { sum = load<Floats>(out + r * size + column); });
            for (int cell = 0; cell < chunk_cells; ++cell) {
                for_each_sum([&](Floats& sum, int r, int column) SPECTUNE_INLINE {
                    sum = fma(splat(weights[r * stride + cell]),
                              load<Floats>(values + cell * size + column), sum);
                });
            }
            for_each_sum([&](Floats& sum, int r, int column)
                             SPECTUNE_INLINE { store(out + r * size + column, sum); });
        }
    });
}

constexpr AttentionKernel attention_kernel = {lanes, 4 * lanes, widen, score, soften, blend};

}  // namespace
}  // namespace spectune
