#include "kernels/panel.h"

#include <cstring>

namespace spectune {
namespace {

// Calls `copy(offset in the plain row, offset in the packed matrix, a value of its type)` for each
// field.
template <class Copy>
void for_each_field(const Matrix& matrix, int64_t row, Copy copy) {
    const Block block = matrix.block();
    const size_t row_bytes = matrix.row_bytes(), lane = row % panel_rows;
    const size_t panel = row / panel_rows * matrix.panel_bytes();
    const auto fields = [&](size_t from, size_t to, auto field) {
        for (size_t at = from; at < to; at += sizeof field) {
            copy(at, panel + at * panel_rows + lane * sizeof field, field);
        }
    };
    for (size_t start = 0; start < row_bytes; start += block.bytes) {
        fields(start, start + block.scales_at, uint32_t{});
        fields(start + block.scales_at, start + block.scales_end, uint16_t{});
        fields(start + block.scales_end, start + block.bytes, uint32_t{});
    }
}

// Flipping a signed byte's top bit adds 128, and flipping it again takes that away.
template <class Field>
void copy_field(Type type, const uint8_t* from, uint8_t* to, Field field) {
    std::memcpy(&field, from, sizeof field);
    if (type == Type::q8_0 && sizeof field == 4)
        field ^= static_cast<Field>(q8_0_zero * 0x01010101u);
    std::memcpy(to, &field, sizeof field);
}

// Q5_0 has weight i's fifth bit at bit i of one word. A panel has it at bit i / 4 of byte i % 4,
// where one shift lines it up with the weight's other bits.
constexpr int fifth_bits_at = 2;

uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
    const uint32_t differ = (word ^ word >> distance) & mask;
    return word ^ differ ^ differ << distance;
}

// Each swap exchanges two bits of every bit's index. Together they rotate the index by two.
constexpr struct {
    uint32_t mask;
    int distance;
} swaps[] = {{0x0a0a0a0a, 3}, {0x00cc00cc, 6}, {0x0000f0f0, 12}, {0x0000ff00, 8}};

void move_fifth_bits(uint8_t* field, bool to_panel) {
    uint32_t word;
    std::memcpy(&word, field, sizeof word);
    for (int i = 0; i < 4; ++i) {
        const auto& swap = swaps[to_panel ? i : 3 - i];
        word = swap_bits(word, swap.mask, swap.distance);
    }
    std::memcpy(field, &word, sizeof word);
}

}  // namespace

void Matrix::pack_row(int64_t row, const uint8_t* plain, uint8_t* packed) const {
    for_each_field(*this, row, [=, type = type](size_t from, size_t to, auto field) {
        copy_field(type, plain + from, packed + to, field);
    });
    if (type != Type::q5_0) return;
    uint8_t* lane = packed + row / panel_rows * panel_bytes() + row % panel_rows * sizeof(uint32_t);
    for (size_t at = fifth_bits_at; at < row_bytes(); at += block().bytes) {
        move_fifth_bits(lane + at * panel_rows, true);
    }
}

void Matrix::unpack_row(int64_t row, const uint8_t* packed, uint8_t* plain) const {
    for_each_field(*this, row, [=, type = type](size_t to, size_t from, auto field) {
        copy_field(type, packed + from, plain + to, field);
    });
    if (type != Type::q5_0) return;
    for (size_t at = fifth_bits_at; at < row_bytes(); at += block().bytes) {
        move_fifth_bits(plain + at, false);
    }
}

}  // namespace spectune
