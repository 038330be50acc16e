// How quantised weights lie in memory: in panels of 16 rows, the same for every instruction set.
//
// A row in ggml is a run of blocks, and a block is 16-bit scales and 32-bit words of weights. A
// panel holds the same bytes, with each field followed by that field of the other 15 rows. So one
// vector load gives four weights of each of several rows, and a lane only ever sums its own row.
#pragma once

#include <cstddef>
#include <cstdint>

namespace spectune {

constexpr int panel_rows = 16;

enum class Type { q8_0, q4_0, q5_0, q4_k, q5_k, q6_k };
constexpr int type_count = 6;

// x86 multiplies unsigned weights, so there a panel holds Q8_0's with this added.
#if defined(__x86_64__)
constexpr int q8_0_zero = 128;
#else
constexpr int q8_0_zero = 0;
#endif

// One of ggml's blocks.
struct Block {
    int weights;
    int bytes;
    int scales_at;  // The bytes from here to `scales_end` are 16-bit floats.
    int scales_end;
};

constexpr Block blocks[type_count] = {
    {32, 34, 0, 2},   {32, 18, 0, 2},   {32, 22, 0, 2},
    {256, 144, 0, 4}, {256, 176, 0, 4}, {256, 210, 208, 210},
};

constexpr const Block& block_of(Type type) { return blocks[static_cast<int>(type)]; }

// Rows of one type and length. The last panel is whole in memory, even if rows are missing.
struct Matrix {
    Type type;
    int64_t rows;
    int64_t columns;

    const Block& block() const { return block_of(type); }
    int64_t panels() const { return (rows + panel_rows - 1) / panel_rows; }
    size_t row_bytes() const { return columns / block().weights * block().bytes; }
    size_t panel_bytes() const { return panel_rows * row_bytes(); }
    size_t bytes() const { return panels() * panel_bytes(); }

    // From ggml's layout into `packed`, and back.
    void pack_row(int64_t row, const uint8_t* plain, uint8_t* packed) const;
    void unpack_row(int64_t row, const uint8_t* packed, uint8_t* plain) const;
};

}  // namespace spectune
