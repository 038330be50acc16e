// Attention whose result for a token depends only on what that token can see.
//
// Drafts, trees and other requests decide which cells of the cache a token's context lands in, and
// a sum of floats changes with its order. So cells are summed in an order that comes from their
// contents, and a hidden cell adds exactly nothing. A long context is summed in parts, which also
// come from its contents, so that any number of threads can share them.
#pragma once

#include "kernels/isa.h"
#include "kernels/team.h"

namespace spectune {

// A row of numbers for each token, or cell, and each head. Strides are in bytes.
template <class Byte>
struct Rows {
    Byte* data;
    int size;
    int heads;
    size_t stride, head_stride;

    Byte* at(int64_t index, int head) const { return data + index * stride + head * head_stride; }
};

struct Cache : Rows<const uint8_t> {
    size_t row_bytes;
    void (*to_floats)(const void* row, float* floats, int64_t size);
};

struct Attention {
    int tokens;
    Rows<const uint8_t> queries;  // Of floats.
    Cache keys, values;
    Rows<uint8_t> results;  // Of floats.

    const uint16_t* mask;  // [token][column], 16-bit floats that are added to the scores.
    int columns;
    const int32_t* cells;  // Each column's cell, or -1. If null, columns are cells.

    float scale;
    float softcap;       // Or 0.
    const float* sinks;  // A score for each head that takes weight and has no value. Or null.
};

size_t attention_scratch_bytes(int64_t rows, int columns, int value_size);

// Every thread of the team calls it. A row is one token's query for one head.
void attend(const Isa& isa, const Attention& attention, const Team& team);

}  // namespace spectune
