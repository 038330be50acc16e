// A panel of floats times a tile of tokens. The rows are read as ggml stores them.
//
// Four rows meet a few tokens at a time, over one slab's columns. A token's sum takes the same
// steps in the same order whatever is beside it.
#pragma once

#include "kernels/isa.h"
#include "kernels/simd/vector.h"

namespace spectune {
namespace {

struct F32 {
    static constexpr const Type* type = type_named("f32");
    static Floats read(const void* at) { return load<Floats>(at); }
};

struct F16 {
    static constexpr const Type* type = type_named("f16");
    static Floats read(const void* at) { return load_halves(at); }
};

struct BF16 {
    static constexpr const Type* type = type_named("bf16");
    static Floats read(const void* at) { return (Floats)(load_shorts(at) << 16); }
};

struct F8_E4M3 {
    static constexpr const Type* type = type_named("f8_e4m3");
    static Floats read(const void* at) {
        const Words bytes = load_bytes(at);
        const Words is_nan = (Words)((bytes & 127) == e4m3_nan);
        return (Floats)((Words)e4m3_magnitude(bytes) | bytes >> 7 << 31 | is_nan);
    }
};

constexpr int float_rows = 4;
constexpr int float_tokens = lanes == 8 ? 3 : 6;

void copy_activations(const float* activations, int64_t columns, void* slab) {
    auto* floats = static_cast<float*>(slab);
    std::memcpy(floats, activations, columns * sizeof(float));
    for (; columns % lanes; ++columns) floats[columns] = 0;
}

// Four rows of one slab.
struct Strip {
    const uint8_t* rows[float_rows];
    int columns;
    int64_t bytes_ahead;  // From each row to what will be read in its place next.
};

template <class Source, int tokens>
SPECTUNE_INLINE inline void add_strip(const Strip& strip, const float* activations, float* out) {
    constexpr int weight_bytes = Source::type->bytes();
    constexpr int line_columns = cache_line_bytes / weight_bytes;
    Floats sums[tokens][float_rows] = {};
    const auto add_vector = [&](int column, auto read) SPECTUNE_INLINE {
        unroll<float_rows>([&](int row) SPECTUNE_INLINE {
            const Floats weights = read(strip.rows[row] + column * weight_bytes);
            unroll<tokens>([&](int t) SPECTUNE_INLINE {
                const Floats token = load<Floats>(activations + t * slab_columns + column);
                sums[t][row] = fma(weights, token, sums[t][row]);
            });
        });
    };
    int column = 0;
    for (; column + line_columns <= strip.columns; column += line_columns) {
        for (const uint8_t* row : strip.rows) {
            __builtin_prefetch(row + column * weight_bytes + strip.bytes_ahead, 0, 2);
        }
        unroll<line_columns / lanes>(
            [&](int i) SPECTUNE_INLINE { add_vector(column + i * lanes, Source::read); });
    }
    for (; column < strip.columns; column += lanes) {
        const int count = std::min(lanes, strip.columns - column);
        add_vector(column, [count](const uint8_t* weights) SPECTUNE_INLINE {
            uint8_t padded[lanes * weight_bytes] = {};
            for (int at = 0; at < count * weight_bytes; ++at) padded[at] = weights[at];
            return Source::read(padded);
        });
    }
    unroll<tokens>([&](int t) SPECTUNE_INLINE {
        float totals[float_rows];
        store_totals(sums[t], totals);
        for (int row = 0; row < float_rows; ++row) out[t * panel_rows + row] += totals[row];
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
            const uint8_t* start = std::min(panel + (first_row + row) * row_bytes, task.last_row);
            strip.rows[row] = start + column * weight_bytes;
        }
        strip.columns = std::min<int64_t>(slab_columns, task.columns - column);
        strip.bytes_ahead = bytes_ahead;
        const float* slab = static_cast<const float*>(task.activations) + column * task.tokens;
        add_strip<Source, tokens>(strip, slab + token * slab_columns, sums[token] + first_row);
    };
    std::memset(sums, 0, task.tokens * sizeof sums[0]);
    // A few tokens wait on memory, which is read fastest in order.
    if (task.tokens <= 2 * float_tokens) {
        for (int row = 0; row < panel_rows; row += float_rows) {
            for (int64_t column = 0; column < task.columns; column += slab_columns) {
                in_tiles<float_tokens>(task.tokens, [&](int token, auto tokens) SPECTUNE_INLINE {
                    add(row, column, token, tokens, float_rows * row_bytes);
                });
            }
        }
        return;
    }
    // Many take turns on a slab, and each turn's activations meet all the rows.
    for (int64_t column = 0; column < task.columns; column += slab_columns) {
        const bool is_last = column + slab_columns >= task.columns;
        const int64_t columns_ahead = is_last ? panel_rows * task.columns - column : slab_columns;
        in_tiles<float_tokens>(task.tokens, [&](int token, auto tokens) SPECTUNE_INLINE {
            for (int row = 0; row < panel_rows; row += float_rows) {
                add(row, column, token, tokens, columns_ahead * weight_bytes);
            }
        });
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
