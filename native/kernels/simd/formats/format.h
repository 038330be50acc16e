// A quantised type is only a way to read a group of 32 weights from a panel: its format.
//
// A weight is scale * (byte - zero) - minimum. A format gives the bytes by `word(i)`, which is
// weights 4i to 4i + 3 of each row, and the rest by `scale(part)` and `minimum(part)`.
#pragma once

#include "kernels/isa.h"
#include "kernels/simd/vector.h"

namespace spectune {
namespace {

constexpr int group_words = group_size / 4;
constexpr int panel_vectors = panel_rows / lanes;

SPECTUNE_INLINE inline Words moved(Words words, int from, int to) {
    return from >= to ? words >> (from - to) : words << (to - from);
}

// One group of `lanes` neighbouring rows. Offsets are those of the fields in ggml's own block.
struct Format {
    // Each format also has its `type`, and `top`, which is its largest byte.
    static constexpr int zero = 0;
    static constexpr int parts = 1;  // How many scales a group has.
    static constexpr bool has_minimum = false;
    static constexpr bool is_coded = false;  // See codebooks.h.

    const uint8_t* start;
    size_t first_row;
    size_t group;

    const uint8_t* field(size_t at, size_t size) const {
        return start + at * panel_rows + first_row * size;
    }
    Words words(size_t at) const { return load<Words>(field(at, 4)); }
    Words shorts(size_t at) const { return load_shorts(field(at, 2)); }
    Words bytes(size_t at) const { return load_bytes(field(at, 1)); }
    Floats halves(size_t at) const { return load_halves(field(at, 2)); }

    // `count` bits as a number, from bit `first` of the words that start at `at`, moved to bit
    // `to`.
    SPECTUNE_INLINE Words number(size_t at, int first, int count, int to = 0) const {
        return moved(words(at + first / 32 * 4), first % 32, to) & ((1u << count) - 1) << to;
    }
};

// `count` bits of every byte, moved from bit `from` to bit `to`.
SPECTUNE_INLINE inline Words bits_of(Words words, int from, int count, int to = 0) {
    return moved(words, from, to) & (((1u << count) - 1) << to) * 0x01010101u;
}

// Word i of a group that is stored as 16 bytes: its first half low, and its second half high.
SPECTUNE_INLINE inline Words nibbles(const Format& format, size_t at, int i) {
    return bits_of(format.words(at + i % 4 * 4), i / 4 * 4, 4);
}

// The sixteen values that a nibble can stand for, as bytes with the format's zero added.
struct Values {
    uint8_t bytes[16];

    constexpr Values(int zero, std::initializer_list<int> values) : bytes() {
        uint8_t* byte = bytes;
        for (const int value : values) *byte++ = zero + value;
    }

    Words of(Words nibbles) const { return look_up(bytes, nibbles); }
};

}  // namespace
}  // namespace spectune
