// The inner loops, which are compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "kernels/panel.h"
#include "kernels/reading.h"

namespace spectune {

constexpr int cache_line_bytes = 64;
constexpr int group_size = 32;

// 32 of one token's activations, as 8-bit integers.
struct Group {
    uint32_t words[group_size / 4];
    float scale;
    union {
        uint32_t offsets[4];  // What the weights' zero takes from each run of products.
        float sums[2];        // Of the integers under each minimum, negated.
    };
};

// Weights are taken so many columns at a time.
constexpr int slab_columns = 512, slab_groups = slab_columns / group_size;

// The most tokens that share one reading of a panel.
constexpr int tile_tokens = 48;

struct Streams {
    const uint8_t* first;
    int count;
    int64_t bytes_apart;
};

using Sums = float[tile_tokens][panel_rows];

struct ProductTask {
    Streams panels;
    Streams next;             // The panels that this thread will probably take after them.
    const uint8_t* last_row;  // Of a matrix of floats, whose last panel may not be whole.
    int64_t columns;
    const void* activations;  // [slab][token], as `prepare` writes them.
    int tokens;
    Reading reading;
};

struct ProductKernel {
    // Writes one token's activations for one slab, as groups or as floats.
    void (*prepare)(const float* activations, int64_t columns, void* slab);
    // Writes each panel's sums.
    void (*multiply)(const ProductTask& task, Sums* sums);
};

// Attention reads this many cells of the cache at a time.
constexpr int chunk_cells = 32;

struct Softened {
    float peak;   // The largest score.
    float total;  // Of the exponentials.
};

// One head's rows of a chunk, as 16-bit floats where they lie in the cache.
struct HalfChunk {
    const uint8_t* rows[chunk_cells];
    const uint8_t* ahead[chunk_cells];  // Rows to prefetch meanwhile.
};

struct AttentionKernel {
    int key_multiple, value_multiple;  // Rows are padded with zeros to these.
    void (*widen)(const void* halves, float* floats, int64_t count);
    // scores[row][cell] = queries[row] . keys[cell], for one chunk.
    void (*score)(const float* queries, int rows, const float* keys, int size, float* scores,
                  int64_t stride);
    // Replaces each score by exp(score + mask - the largest). The mask is of 16-bit floats.
    Softened (*soften)(float* scores, const uint16_t* mask, int64_t count);
    // sums[row] += weights[row][cell] * values[cell], for each cell of one chunk in turn.
    void (*blend)(const float* weights, int64_t stride, int rows, const float* values, int size,
                  float* sums);
    // These two give the same bits. They suit a few rows, and a size that needs no padding.
    void (*score_halves)(const float* queries, int rows, const HalfChunk& keys, int size,
                         float* scores, int64_t stride);
    void (*blend_halves)(const float* weights, int64_t stride, int rows, const HalfChunk& values,
                         int size, float* sums);
};

// What one token does to a delta-net head's square state: state * decay + deltas * key.
struct Update {
    float decay;
    float* deltas;  // One for each row.
    const float* key;
};

struct DeltaToken {
    const float* query;
    const float* value;
    float strength;  // How far the state moves towards recalling the value from the key.
    Update update;   // Its deltas are yet to be found.
    float* result;
};

// A state's size is a multiple of this. `to` may be the same as `from`.
constexpr int state_multiple = 16;

struct DeltaNetKernel {
    void (*replay)(const float* from, float* to, int size, const Update* updates, int count);
    void (*advance)(const float* from, float* to, int size, const DeltaToken& token);
};

struct Isa {
    const char* name;
    ProductKernel products[type_count];
    AttentionKernel attention;
    DeltaNetKernel delta_net;
};

// Those that this CPU can run, fastest first, and then null.
const Isa* const* runnable_isas();

}  // namespace spectune
