// How weights lie in memory: in panels of 16 rows, the same for every instruction set.
//
// A panel of a quantised type holds ggml's own bytes, with each field followed by that field of the
// other 15 rows. So one vector load gives four weights of each of several rows, and a lane only
// ever sums its own row. Bits are moved within their word, to where one shift lines them up.
//
// A panel of floats is 16 rows just as ggml has them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/types.h"

namespace spectune {

constexpr int panel_rows = 16;

// x86 multiplies unsigned weights, so there a panel holds signed bytes with this added.
#if defined(__x86_64__)
constexpr int signed_zero = 128;
#else
constexpr int signed_zero = 0;
#endif

// Rows of one type and length. The last panel is whole in memory, unless it is of floats.
struct Matrix {
    const Type* type;
    int64_t rows;
    int64_t columns;

    int64_t panels() const { return (rows + panel_rows - 1) / panel_rows; }
    size_t row_bytes() const { return columns / type->weights * type->bytes(); }
    size_t panel_bytes() const { return panel_rows * row_bytes(); }
    size_t bytes() const {
        return type->is_float() ? rows * row_bytes() : panels() * panel_bytes();
    }

    // So many rows, from ggml's layout into the whole matrix `packed`, and back.
    void pack(int64_t first_row, int64_t count, const uint8_t* plain, uint8_t* packed) const;
    void unpack(int64_t first_row, int64_t count, const uint8_t* packed, uint8_t* plain) const;
};

}  // namespace spectune
