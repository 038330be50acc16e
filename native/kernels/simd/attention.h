// The inner loops of attention. None lets a row's result depend on the rows or cells beside it.
#pragma once

#include "kernels/isa.h"
#include "kernels/simd/vector.h"

namespace spectune {
namespace {

// A tile is so many rows by `tile_vectors` vectors, whose sums fill the registers.
constexpr int rows_together = lanes == 8 ? 3 : 4;
constexpr int tile_vectors(int rows) { return rows > rows_together ? 2 : 4; }

void widen(const void* halves, float* floats, int64_t count) {
    const auto* from = static_cast<const uint16_t*>(halves);
    int64_t at = 0;
    for (; at + lanes <= count; at += lanes) store(floats + at, load_halves(from + at));
    if (at == count) return;
    uint16_t rest[lanes] = {};
    std::memcpy(rest, from + at, (count - at) * sizeof *rest);
    store(floats + at, load_halves(rest));
}

// The two ways to read a chunk.
struct Widened {
    static constexpr int most_rows = rows_together;
    const float* floats;
    int size;

    Floats at(int cell, int column) const { return load<Floats>(floats + cell * size + column); }
    void prefetch(int, int, int) const {}
};

struct InPlace {
    static constexpr int most_rows = 4;  // Each tile converts the chunk again.
    const HalfChunk& chunk;

    Floats at(int cell, int column) const {
        return load_halves(chunk.rows[cell] + column * sizeof(uint16_t));
    }

    // Inlined, or the compiler would drop a call that has no effect.
    SPECTUNE_INLINE void prefetch(int cell, int column, int columns) const {
        const uint8_t* start = chunk.ahead[cell] + column * sizeof(uint16_t);
        for (size_t byte = 0; byte < columns * sizeof(uint16_t); byte += cache_line_bytes) {
            __builtin_prefetch(start + byte, 0, 2);
        }
    }
};

template <int rows, int cells, class Chunk>
SPECTUNE_INLINE inline void score_tile(const float* queries, Chunk keys, int first_cell, int size,
                                       float* scores, int64_t stride) {
    Floats sums[rows * cells / 4][4] = {};
    for (int at = 0; at < size; at += lanes) {
        unroll<rows * cells>([&](int step) SPECTUNE_INLINE {
            const int c = step / rows, r = step % rows;
            Floats& sum = sums[(r * cells + c) / 4][(r * cells + c) % 4];
            sum = fma(load<Floats>(queries + r * size + at), keys.at(first_cell + c, at), sum);
        });
    }
    unroll<rows * cells / 4>([&](int group) SPECTUNE_INLINE {
        float totals[4];
        store_totals(sums[group], totals);
        unroll<4 / cells>([&](int r) SPECTUNE_INLINE {
            float* row = scores + (group * 4 / cells + r) * stride;
            std::memcpy(row, totals + r * cells, cells * sizeof(float));
        });
    });
}

template <class Chunk>
void score_chunk(const float* queries, int rows, Chunk keys, int size, float* scores,
                 int64_t stride) {
    for (int cell = 0; cell < chunk_cells; cell += 4) {
        unroll<4>([&](int c) SPECTUNE_INLINE { keys.prefetch(cell + c, 0, size); });
        in_tiles<Chunk::most_rows>(rows, [&](int row, auto count) SPECTUNE_INLINE {
            constexpr int cells = tile_vectors(count);
            unroll<4 / cells>([&](int half) SPECTUNE_INLINE {
                const int first = cell + half * cells;
                score_tile<count, cells>(queries + row * size, keys, first, size,
                                         scores + row * stride + first, stride);
            });
        });
    }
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

template <int rows, int vectors, class Chunk>
SPECTUNE_INLINE inline void blend_tile(const float* weights, int64_t stride, Chunk values,
                                       int first_column, int size, float* out, bool prefetches) {
    Floats sums[rows][vectors];
    const auto for_each_sum = [&](auto body) SPECTUNE_INLINE {
        unroll<rows * vectors>([&](int i) SPECTUNE_INLINE {
            body(sums[i % rows][i / rows], i % rows, first_column + i / rows * lanes);
        });
    };
    for_each_sum([&](Floats& sum, int r, int column)
                     SPECTUNE_INLINE { sum = load<Floats>(out + r * size + column); });
    for (int cell = 0; cell < chunk_cells; ++cell) {
        if (prefetches) values.prefetch(cell, first_column, 4 * lanes);
        for_each_sum([&](Floats& sum, int r, int column) SPECTUNE_INLINE {
            sum = fma(splat(weights[r * stride + cell]), values.at(cell, column), sum);
        });
    }
    for_each_sum([&](Floats& sum, int r, int column)
                     SPECTUNE_INLINE { store(out + r * size + column, sum); });
}

template <class Chunk>
void blend_chunk(const float* weights, int64_t stride, int rows, Chunk values, int size,
                 float* out) {
    for (int at = 0; at < size; at += 4 * lanes) {
        in_tiles<Chunk::most_rows>(rows, [&](int row, auto count) SPECTUNE_INLINE {
            constexpr int vectors = tile_vectors(count);
            unroll<4 / vectors>([&](int half) SPECTUNE_INLINE {
                const bool is_first = row == 0 && half == 0;
                blend_tile<count, vectors>(weights + row * stride, stride, values,
                                           at + half * vectors * lanes, size, out + row * size,
                                           is_first);
            });
        });
    }
}

void score(const float* queries, int rows, const float* keys, int size, float* scores,
           int64_t stride) {
    score_chunk(queries, rows, Widened{keys, size}, size, scores, stride);
}

void blend(const float* weights, int64_t stride, int rows, const float* values, int size,
           float* out) {
    blend_chunk(weights, stride, rows, Widened{values, size}, size, out);
}

void score_halves(const float* queries, int rows, const HalfChunk& keys, int size, float* scores,
                  int64_t stride) {
    score_chunk(queries, rows, InPlace{keys}, size, scores, stride);
}

void blend_halves(const float* weights, int64_t stride, int rows, const HalfChunk& values, int size,
                  float* out) {
    blend_chunk(weights, stride, rows, InPlace{values}, size, out);
}

constexpr AttentionKernel attention_kernel = {lanes,  4 * lanes, widen,        score,
                                              soften, blend,     score_halves, blend_halves};

}  // namespace
}  // namespace spectune
