// The inner loops, which are compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "kernels/panel.h"

namespace spectune {

constexpr int group_size = 32;

// 32 of one token's activations, as 8-bit integers.
struct Group {
    uint32_t words[group_size / 4];
    float scale;
    union {
        int32_t offsets[2];  // What the weights' zero point takes from the sum under each scale.
        float sum;           // Of the integers, negated, for weights that have a minimum instead.
    };
};

// Weights are taken so many columns at a time.
constexpr int slab_columns = 512, slab_groups = slab_columns / group_size;

// The most tokens that share one reading of a panel.
constexpr int tile_tokens = 48;

// A core reads memory faster from a few distant places at once than from one. So a kernel
// takes several panels, evenly spaced, and each is followed by the panel that comes next for it.
constexpr int most_streams = 3;

struct Streams {
    const uint8_t* first;
    int count;
    int64_t bytes_apart;
};

using Sums = float[tile_tokens][panel_rows];

struct ProductKernel {
    void (*quantize)(const float* activations, int64_t columns, Group* groups);
    // From `groups[slab][token][group]`, writes each panel's sums.
    void (*multiply)(Streams panels, int64_t columns, const Group* groups, int tokens, Sums* sums);
};

// Attention reads this many cells of the cache at a time.
constexpr int chunk_cells = 32;

struct AttentionKernel {
    int key_multiple, value_multiple;  // Rows are padded with zeros to these.
    void (*widen)(const void* halves, float* floats, int64_t count);
    // scores[row][cell] = queries[row] . keys[cell], for one chunk.
    void (*score)(const float* queries, int rows, const float* keys, int size, float* scores,
                  int64_t stride);
    // Replaces each score by exp(score + mask - the largest, or `sink`), and returns their sum with
    // the sink's. The mask is of 16-bit floats.
    float (*soften)(float* scores, const uint16_t* mask, int64_t count, float sink);
    // sums[row] += weights[row][cell] * values[cell], for each cell of one chunk in turn.
    void (*blend)(const float* weights, int64_t stride, int rows, const float* values, int size,
                  float* sums);
};

struct Isa {
    const char* name;
    ProductKernel products[type_count];
    AttentionKernel attention;
};

// Those that this CPU can run, fastest first, and then null.
const Isa* const* runnable_isas();

}  // namespace spectune
