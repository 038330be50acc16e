// A slab of a panel as plain bytes and scales, in the CPU's first cache.
#pragma once

#include "kernels/simd/formats/format.h"

namespace spectune {
namespace {

// A group with the work of reading it done, for many tokens to use.
struct UnpackedGroup {
    Words words[group_words][panel_vectors];
    Floats scales[2][panel_vectors];
    Floats minimums[2][panel_vectors];
};

struct Unpacked : Format {
    static constexpr Type block = {"", group_size, {{{}, sizeof(UnpackedGroup) / panel_rows}}};
    static constexpr const Type* type = &block;

    Words word(int i) const { return words(4 * i); }
    Floats scale(int part) const { return (Floats)words(group_size + 4 * part); }
    Floats minimum(int part) const { return scale(2 + part); }
};

// Calls `body(weights)` for each group of so many columns, with a `Source` for each vector of rows.
template <class Source, bool is_unrolled = true, class Body>
SPECTUNE_INLINE inline void for_each_group(const uint8_t* panel, int64_t columns, Body body) {
    constexpr Type type = *Source::type;
    const auto visit = [&](size_t group) SPECTUNE_INLINE {
        Source weights[panel_vectors];
        unroll<panel_vectors>([&](size_t v) SPECTUNE_INLINE {
            static_cast<Format&>(weights[v]) = {panel, v * lanes, group};
        });
        body(weights);
    };
    for (; columns > 0; columns -= type.weights, panel += type.bytes() * panel_rows) {
        if constexpr (is_unrolled) {
            unroll<type.weights / group_size>(visit);
        } else {
#pragma GCC unroll 1
            for (int group = 0; group < type.weights / group_size; ++group) visit(group);
        }
    }
}

// Reads a group's weights from their codebook. Its words hold the indices until then.
template <class Source>
SPECTUNE_INLINE inline void decode(const Source& weights, int v, UnpackedGroup& out) {
    constexpr int words_an_entry = group_words / Source::entries;
    unroll<Source::entries>([&](int entry) SPECTUNE_INLINE {
        const Words ranks = gather(Source::book, out.words[entry * words_an_entry][v]);
        unroll<words_an_entry>([&](int half) SPECTUNE_INLINE {
            const int i = entry * words_an_entry + half;
            const Words four_ranks = words_an_entry > 1 ? bits_of(ranks, 4 * half, 4) : ranks;
            out.words[i][v] = Source::values.of(four_ranks | weights.signs(i));
        });
    });
}

template <class Source>
__attribute__((noinline)) void unpack(const uint8_t* __restrict panel, int64_t columns,
                                      UnpackedGroup* __restrict slab) {
    UnpackedGroup* out = slab;
    for_each_group<Source>(panel, columns, [&](const Source* weights) SPECTUNE_INLINE {
        unroll<panel_vectors>([&](int v) SPECTUNE_INLINE {
            unroll<group_words>([&](int i) SPECTUNE_INLINE {
                if constexpr (!Source::is_coded) {
                    out->words[i][v] = weights[v].word(i);
                } else if (i * Source::entries % group_words == 0) {
                    out->words[i][v] = weights[v].index(i * Source::entries / group_words);
                }
            });
            unroll<Source::parts>([&](int part) SPECTUNE_INLINE {
                out->scales[part][v] = weights[v].scale(part);
                if constexpr (Source::has_minimum) {
                    out->minimums[part][v] = weights[v].minimum(part);
                }
            });
        });
        ++out;
    });
    if constexpr (Source::is_coded) {
        out = slab;
        // Unrolled, this would not fit the CPU's cache of code.
        for_each_group<Source, false>(panel, columns, [&](const Source* weights) SPECTUNE_INLINE {
            unroll<panel_vectors>([&](int v) SPECTUNE_INLINE { decode(weights[v], v, *out); });
            ++out;
        });
    }
}

}  // namespace
}  // namespace spectune
