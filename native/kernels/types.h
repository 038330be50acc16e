// The types of weights, as ggml stores them: each row is a run of blocks.
#pragma once

#include <iterator>
#include <string_view>

namespace spectune {

// What a part of a block holds, which decides how a panel holds it. See panel.h.
enum class Field {
    bytes,
    halves,  // Of 16 bits.
    words,   // Of 32 bits.
    signed_bytes,
    bits,       // One for each weight, in order.
    bit_pairs,  // Two for each weight, in order.
};

struct Run {
    Field field;
    int bytes;
};

struct Type {
    std::string_view name;  // As in ggml.
    int weights;            // In a block.
    Run runs[4];            // A block's parts, in order.

    constexpr int bytes() const {
        int total = 0;
        for (const Run& run : runs) total += run.bytes;
        return total;
    }
    constexpr bool is_float() const { return weights == 1; }
};

inline constexpr Type types[] = {
    {"q8_0", 32, {{Field::halves, 2}, {Field::signed_bytes, 32}}},
    {"q5_0", 32, {{Field::halves, 2}, {Field::bits, 4}, {Field::words, 16}}},
    {"q5_1", 32, {{Field::halves, 4}, {Field::bits, 4}, {Field::words, 16}}},
    {"q4_0", 32, {{Field::halves, 2}, {Field::words, 16}}},
    {"q4_1", 32, {{Field::halves, 4}, {Field::words, 16}}},
    {"q2_0", 64, {{Field::halves, 2}, {Field::bit_pairs, 16}}},
    {"q1_0", 128, {{Field::halves, 2}, {Field::bits, 16}}},
    {"q6_K", 256, {{Field::words, 208}, {Field::halves, 2}}},
    {"q5_K", 256, {{Field::halves, 4}, {Field::words, 172}}},
    {"q4_K", 256, {{Field::halves, 4}, {Field::words, 140}}},
    {"q3_K", 256, {{Field::words, 108}, {Field::halves, 2}}},
    {"q2_K", 256, {{Field::words, 80}, {Field::halves, 4}}},
    {"tq2_0", 256, {{Field::words, 64}, {Field::halves, 2}}},
    {"tq1_0", 256, {{Field::words, 52}, {Field::halves, 2}}},
    {"iq4_nl", 32, {{Field::halves, 2}, {Field::words, 16}}},
    {"iq4_xs", 256, {{Field::halves, 4}, {Field::words, 132}}},
    {"mxfp4", 32, {{Field::bytes, 1}, {Field::words, 16}}},
    {"nvfp4", 64, {{Field::words, 36}}},
    {"iq3_s", 256, {{Field::halves, 2}, {Field::words, 72}, {Field::bits, 32}, {Field::words, 4}}},
    {"iq3_xxs", 256, {{Field::halves, 2}, {Field::words, 96}}},
    {"iq2_s", 256, {{Field::halves, 2}, {Field::words, 32}, {Field::bits, 32}, {Field::words, 16}}},
    {"iq2_xs", 256, {{Field::halves, 2}, {Field::words, 72}}},
    {"iq2_xxs", 256, {{Field::halves, 2}, {Field::words, 64}}},
    {"iq1_m", 256, {{Field::words, 56}}},
    {"iq1_s", 256, {{Field::halves, 2}, {Field::words, 48}}},
    {"f32", 1, {{Field::words, 4}}},
    {"f16", 1, {{Field::halves, 2}}},
    {"bf16", 1, {{Field::halves, 2}}},
    {"f8_e4m3", 1, {{Field::bytes, 1}}},
};

constexpr int type_count = std::size(types);

// Returns null for a name that is not here.
constexpr const Type* type_named(std::string_view name) {
    for (const Type& type : types) {
        if (type.name == name) return &type;
    }
    return nullptr;
}

}  // namespace spectune
