// A panel of floats times a tile of tokens. The rows are read as ggml stores them.
//
// Four rows meet a few tokens at a time, over one slab's columns. A token's sum takes the same
// steps in the same order whatever is beside it.
#pragma once

#include "kernels/isa.h"
#include "kernels/simd/vector.h"
#include "kernels/team.h"

namespace spectune {
namespace {

// A type's `read` gives one vector of weights. Where it has two `sweeps`, the first takes the even
// columns and the second the odd ones.
struct F32 {
    static constexpr const Type* type = type_named("f32");
    static constexpr int sweeps = 1;
    static Floats read(const uint8_t* at, int) { return load<Floats>(at); }
};

struct F16 {
    static constexpr const Type* type = type_named("f16");
    static constexpr int sweeps = 1;
    static Floats read(const uint8_t* at, int) { return load_halves(at); }
};

// It is the top half of a float, so a sweep takes only a shift or a mask.
struct BF16 {
    static constexpr const Type* type = type_named("bf16");
    static constexpr int sweeps = 2;
    static Floats read(const uint8_t* at, int sweep) {
        const Words pairs = load<Words>(at);
        return (Floats)(sweep ? pairs & 0xffff0000u : pairs << 16);
    }
};

struct F8_E4M3 {
    static constexpr const Type* type = type_named("f8_e4m3");
    static constexpr int sweeps = 1;
    static Floats read(const uint8_t* at, int) {
        const Words bytes = load_bytes(at);
        const Words is_nan = (Words)((bytes & 127) == e4m3_nan);
        return (Floats)((Words)e4m3_magnitude(bytes) | bytes >> 7 << 31 | is_nan);
    }
};

constexpr int float_rows = 4;
constexpr int strips = panel_rows / float_rows;
constexpr int float_tokens = lanes == 8 ? 3 : 6;

// Each sweep's activations lie together, and are padded with zeros to whole vectors.
template <class Source>
void copy_activations(const float* activations, int64_t columns, void* slab) {
    for (int sweep = 0; sweep < Source::sweeps; ++sweep) {
        float* floats = static_cast<float*>(slab) + sweep * slab_columns / Source::sweeps;
        int64_t column = sweep;
        for (; column < columns; column += Source::sweeps) *floats++ = activations[column];
        const int64_t padded = round_up(columns, Source::sweeps * lanes);
        for (; column < padded; column += Source::sweeps) *floats++ = 0;
    }
}

// Every fourth row of one slab. The next strip has the rows that follow these in memory.
struct Strip {
    const uint8_t* rows[float_rows];
    int columns;
    int64_t bytes_ahead;  // From each row to what it prefetches.
    bool prefetches_to_first_cache;
};

template <class Source, int tokens>
__attribute__((noinline)) void add_strip(const Strip& strip, const float* activations, float* out) {
    constexpr int vector_bytes = Source::sweeps * lanes * Source::type->bytes();
    constexpr int step_bytes = std::max(vector_bytes, cache_line_bytes);
    const int64_t bytes = strip.columns * Source::type->bytes();
    const bool to_first_cache = strip.prefetches_to_first_cache;
    Floats sums[tokens][float_rows] = {};
    unroll<Source::sweeps>([&](int sweep) SPECTUNE_INLINE {
        const float* next = activations + sweep * slab_columns / Source::sweeps;
        const auto add_vector = [&](auto weights_of_row) SPECTUNE_INLINE {
            unroll<float_rows>([&](int row) SPECTUNE_INLINE {
                const Floats weights = Source::read(weights_of_row(row), sweep);
                unroll<tokens>([&](int t) SPECTUNE_INLINE {
                    sums[t][row] =
                        fma(weights, load<Floats>(next + t * slab_columns), sums[t][row]);
                });
            });
            next += lanes;
        };
        int64_t at = 0;
        for (; at + step_bytes <= bytes; at += step_bytes) {
            unroll<float_rows / Source::sweeps>([&](int row) SPECTUNE_INLINE {
                const uint8_t* start = strip.rows[row * Source::sweeps + sweep];
                prefetch(start + at + strip.bytes_ahead, to_first_cache);
            });
            unroll<step_bytes / vector_bytes>([&](int i) SPECTUNE_INLINE {
                add_vector([&](int row) { return strip.rows[row] + at + i * vector_bytes; });
            });
        }
        for (; at < bytes; at += vector_bytes) {
            uint8_t padded[float_rows][vector_bytes] = {};
            for (int row = 0; row < float_rows; ++row) {
                for (int i = 0; i < vector_bytes && at + i < bytes; ++i) {
                    padded[row][i] = strip.rows[row][at + i];
                }
            }
            add_vector([&](int row) { return padded[row]; });
        }
    });
    unroll<tokens>([&](int t) SPECTUNE_INLINE {
        float totals[float_rows];
        store_totals(sums[t], totals);
        for (int row = 0; row < float_rows; ++row) {
            out[t * panel_rows + row * strips] += totals[row];
        }
    });
}

template <class Source>
void multiply_panel(const ProductTask& task, const uint8_t* panel, Sums& sums) {
    constexpr int weight_bytes = Source::type->bytes();
    const int64_t row_bytes = task.columns * weight_bytes;
    const auto add = [&](int first_row, int64_t column, int token, auto tokens,
                         int64_t bytes_ahead) SPECTUNE_INLINE {
        Strip strip;
        for (int row = 0; row < float_rows; ++row) {
            const uint8_t* start =
                std::min(panel + (first_row + row * strips) * row_bytes, task.last_row);
            strip.rows[row] = start + column * weight_bytes;
        }
        strip.columns = std::min<int64_t>(slab_columns, task.columns - column);
        strip.bytes_ahead = bytes_ahead;
        strip.prefetches_to_first_cache = task.reading.prefetches_to_first_cache;
        const float* slab = static_cast<const float*>(task.activations) + column * task.tokens;
        add_strip<Source, tokens>(strip, slab + token * slab_columns, sums[token] + first_row);
    };
    std::memset(sums, 0, task.tokens * sizeof sums[0]);
    // A few tokens wait on memory, which is read fastest in order.
    if (task.tokens <= 2 * float_tokens) {
        for (int row = 0; row < strips; ++row) {
            for (int64_t column = 0; column < task.columns; column += slab_columns) {
                in_tiles<float_tokens>(task.tokens, [&](int token, auto tokens) SPECTUNE_INLINE {
                    add(row, column, token, tokens, task.reading.float_bytes_ahead);
                });
            }
        }
        return;
    }
    // Many take turns on a strip, and a slab's activations stay in cache for all its strips.
    for (int64_t column = 0; column < task.columns; column += slab_columns) {
        const bool is_last = column + slab_columns >= task.columns;
        const int64_t columns_ahead = is_last ? panel_rows * task.columns - column : slab_columns;
        for (int row = 0; row < strips; ++row) {
            in_tiles<float_tokens>(task.tokens, [&](int token, auto tokens) SPECTUNE_INLINE {
                add(row, column, token, tokens, columns_ahead * weight_bytes);
            });
        }
    }
}

template <class Source>
void multiply_floats(const ProductTask& task, Sums* sums) {
    for (int i = 0; i < task.panels.count; ++i) {
        multiply_panel<Source>(task, task.panels.first + i * task.panels.bytes_apart, sums[i]);
    }
}

}  // namespace
}  // namespace spectune
