#include "kernels/panel.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace spectune {
namespace {

enum Direction { to_panel, from_panel };

// Exchanges two bits of every bit's index.
struct Swap {
    uint32_t mask;
    int distance;

    uint32_t operator()(uint32_t word) const {
        const uint32_t differ = (word ^ word >> distance) & mask;
        return word ^ differ ^ differ << distance;
    }
};

constexpr Swap swap_0_2 = {0x0a0a0a0a, 3};
constexpr Swap swap_1_3 = {0x00cc00cc, 6};
constexpr Swap swap_2_4 = {0x0000f0f0, 12};
constexpr Swap swap_3_4 = {0x0000ff00, 8};

template <Field field>
using Unit = std::conditional_t<field == Field::bytes, uint8_t,
                                std::conditional_t<field == Field::halves, uint16_t, uint32_t>>;

// In a panel, weight i's bits are at place i / 4 of byte i % 4.
template <Field field, Direction direction>
Unit<field> recoded(Unit<field> unit) {
    if constexpr (field == Field::signed_bytes) {
        return unit ^
               signed_zero * 0x01010101u;  // Flipping the top bit adds 128, or takes it away.
    } else if constexpr (field == Field::bit_pairs) {
        return swap_2_4(swap_1_3(unit));
    } else if constexpr (field == Field::bits && direction == to_panel) {
        return swap_3_4(swap_2_4(swap_1_3(swap_0_2(unit))));
    } else if constexpr (field == Field::bits) {
        return swap_0_2(swap_1_3(swap_2_4(swap_3_4(unit))));
    } else {
        return unit;
    }
}

// Neighbouring rows of one panel. Only one of the two layouts is written to.
struct Rows {
    uint8_t* plain;
    size_t row_bytes;
    uint8_t* panel;
    int first_lane;
    int count;
};

template <Field field, Direction direction>
void copy_run(const Rows rows, size_t start, size_t end) {
    constexpr size_t size = sizeof(Unit<field>);
    const auto copy_units = [&](size_t at, int count) {
        for (int row = 0; row < count; ++row) {
            uint8_t* plain = rows.plain + row * rows.row_bytes + at;
            uint8_t* packed = rows.panel + at * panel_rows + (rows.first_lane + row) * size;
            Unit<field> unit;
            std::memcpy(&unit, direction == to_panel ? plain : packed, size);
            unit = recoded<field, direction>(unit);
            std::memcpy(direction == to_panel ? packed : plain, &unit, size);
        }
    };
    for (size_t at = start; at < end; at += size) {
        if (rows.count == panel_rows) {  // A fixed count is unrolled.
            copy_units(at, panel_rows);
        } else {
            copy_units(at, rows.count);
        }
    }
}

template <Direction direction>
void copy_run(Field field, const Rows& rows, size_t start, size_t end) {
    switch (field) {
        case Field::bytes:
            return copy_run<Field::bytes, direction>(rows, start, end);
        case Field::halves:
            return copy_run<Field::halves, direction>(rows, start, end);
        case Field::words:
            return copy_run<Field::words, direction>(rows, start, end);
        case Field::signed_bytes:
            return copy_run<Field::signed_bytes, direction>(rows, start, end);
        case Field::bits:
            return copy_run<Field::bits, direction>(rows, start, end);
        case Field::bit_pairs:
            return copy_run<Field::bit_pairs, direction>(rows, start, end);
    }
}

template <Direction direction>
void copy_rows(const Matrix& matrix, int64_t row, int64_t count, uint8_t* plain, uint8_t* packed) {
    const size_t row_bytes = matrix.row_bytes();
    while (count > 0) {
        const int lane = row % panel_rows;
        const int taken = std::min<int64_t>(count, panel_rows - lane);
        const Rows rows = {plain, row_bytes, packed + (row - lane) * row_bytes, lane, taken};
        for (size_t at = 0; at < row_bytes;) {
            for (const Run& run : matrix.type->runs) {
                copy_run<direction>(run.field, rows, at, at + run.bytes);
                at += run.bytes;
            }
        }
        plain += taken * row_bytes;
        row += taken;
        count -= taken;
    }
}

}  // namespace

void Matrix::pack(int64_t first_row, int64_t count, const uint8_t* plain, uint8_t* packed) const {
    if (type->is_float()) {
        std::memcpy(packed + first_row * row_bytes(), plain, count * row_bytes());
    } else {
        copy_rows<to_panel>(*this, first_row, count, const_cast<uint8_t*>(plain), packed);
    }
}

void Matrix::unpack(int64_t first_row, int64_t count, const uint8_t* packed, uint8_t* plain) const {
    if (type->is_float()) {
        std::memcpy(plain, packed + first_row * row_bytes(), count * row_bytes());
    } else {
        copy_rows<from_panel>(*this, first_row, count, plain, const_cast<uint8_t*>(packed));
    }
}

}  // namespace spectune
