// A panel of weights times a tile of tokens.
//
// A few tokens' sums are held in registers while the weights pass by. More tokens take turns on a
// slab of the panel that stays in the CPU's first cache, unpacked once for all of them. Either way
// a token's sum takes the same steps in the same order.
#pragma once

#include "kernels/simd/formats.h"
#include "kernels/simd/quantize.h"

namespace spectune {
namespace {

constexpr int tokens_in_registers = lanes == 16 ? 8 : lanes == 8 ? 5 : 4;
constexpr int cache_line_bytes = 64;

// Asks for each stream's next slab, a little at a time and in turn, while the arithmetic runs.
struct Prefetcher {
    Streams ahead;
    int64_t bytes_a_step;
    int stream = 0;

    SPECTUNE_INLINE void step() {
        const uint8_t* next = ahead.first + stream * ahead.bytes_apart;
        for (int64_t at = 0; at < bytes_a_step; at += cache_line_bytes) {
            __builtin_prefetch(next + at, 0, 2);
        }
        if (++stream < ahead.count) return;
        stream = 0;
        ahead.first += bytes_a_step;
    }
};

// Calls `body(weights)` for each group of so many columns, with a `Format` for each vector of rows.
template <class Format, class Body>
SPECTUNE_INLINE inline void for_each_group(const uint8_t* panel, int64_t columns, Body body) {
    constexpr Block block = Format::block;
    for (; columns > 0; columns -= block.weights, panel += block.bytes * panel_rows) {
        unroll<block.weights / group_size>([&](size_t group) SPECTUNE_INLINE {
            Format weights[panel_vectors];
            unroll<panel_vectors>(
                [&](size_t v) SPECTUNE_INLINE { weights[v] = {{panel, v * lanes, group}}; });
            body(weights);
        });
    }
}

// Calls `body(token, vector of rows)` for each sum in registers.
template <int tokens, class Body>
SPECTUNE_INLINE inline void for_each_sum(Body body) {
    unroll<tokens * panel_vectors>(
        [&](int at) SPECTUNE_INLINE { body(at / panel_vectors, at % panel_vectors); });
}

// Adds the products of `count` words, from word `first`.
template <int first, int count, int tokens, class Format>
SPECTUNE_INLINE inline void add_products(const Format* weights, const Group* group,
                                         Ints (&sums)[tokens][panel_vectors]) {
    [[maybe_unused]] Shorts pairs[tokens][panel_vectors];
    unroll<count>([&](int step) SPECTUNE_INLINE {
        for_each_sum<tokens>([&, i = first + step](int t, int v) SPECTUNE_INLINE {
            const Words of_rows = weights[v].word(i),
                        of_token = splat(group[t * slab_groups].words[i]);
#if SPECTUNE_DOT
            sums[t][v] = dot(sums[t][v], of_rows, of_token);
#else
            constexpr int words_in_16_bits = bounds_pairs<Format> ? 1 << (8 - Format::bits) : 8;
            const Shorts products = dot_pairs(of_rows, of_token);
            pairs[t][v] = i % words_in_16_bits ? pairs[t][v] + products : products;
            pin(pairs[t][v]);
            if ((i + 1) % words_in_16_bits) return;
            sums[t][v] += add_pairs(pairs[t][v]);
            pin(sums[t][v]);
#endif
        });
    });
}

template <int tokens, class Format>
SPECTUNE_INLINE inline void add_group(const Format* weights, const Group* group, float* out) {
    constexpr int span = group_words / Format::parts;
    Floats scaled[tokens][panel_vectors];
    unroll<Format::parts>([&](auto part) SPECTUNE_INLINE {
        Ints sums[tokens][panel_vectors];
        for_each_sum<tokens>([&](int t, int v) SPECTUNE_INLINE {
            sums[t][v] = Format::zero ? splat(group[t * slab_groups].offsets[part]) : Ints{};
        });
        add_products<part * span, span>(weights, group, sums);
        for_each_sum<tokens>([&](int t, int v) SPECTUNE_INLINE {
            const Floats sum = to_floats(sums[t][v]), scale = weights[v].scale(part);
            scaled[t][v] = part ? fma(sum, scale, scaled[t][v]) : sum * scale;
        });
    });
    for_each_sum<tokens>([&](int t, int v) SPECTUNE_INLINE {
        const Group& own = group[t * slab_groups];
        Floats value = scaled[t][v];
        if constexpr (Format::has_minimum) value = fma(weights[v].minimum(), splat(own.sum), value);
        float* sum = out + t * panel_rows + v * lanes;
        store(sum, fma(value, splat(own.scale), load<Floats>(sum)));
    });
}

template <class Format, int tokens>
__attribute__((noinline)) void add_columns(const uint8_t* __restrict panel, int64_t columns,
                                           const Group* __restrict group, float* __restrict sums,
                                           Prefetcher& shared) {
    Prefetcher prefetcher = shared;
    for_each_group<Format>(panel, columns, [&](const Format* weights) SPECTUNE_INLINE {
        prefetcher.step();
        add_group<tokens>(weights, group++, sums);
    });
    shared = prefetcher;
}

// Every number of tokens has its own instance.
template <class Format, int most, class... Arguments>
SPECTUNE_INLINE inline void add_columns_for(int tokens, Arguments&&... arguments) {
    unroll<most>([&](auto i) SPECTUNE_INLINE {
        if (tokens == i + 1) add_columns<Format, i + 1>(arguments...);
    });
}

template <class Format>
__attribute__((noinline)) void unpack(const uint8_t* __restrict panel, int64_t columns,
                                      UnpackedGroup* __restrict out) {
    for_each_group<Format>(panel, columns, [&](const Format* weights) SPECTUNE_INLINE {
        unroll<panel_vectors>([&](int v) SPECTUNE_INLINE {
            unroll<group_words>([&](int i)
                                    SPECTUNE_INLINE { out->words[i][v] = weights[v].word(i); });
            out->scales[0][v] = weights[v].scale(0);
            if constexpr (Format::parts > 1) out->scales[1][v] = weights[v].scale(1);
            if constexpr (Format::has_minimum) out->scales[1][v] = weights[v].minimum();
        });
        ++out;
    });
}

// How tokens take turns on a slab: as few turns as the registers allow, and nearly equal ones.
struct Turns {
    int tokens, count, shortest, longer;

    explicit Turns(int all)
        : tokens(all),
          count((all + tokens_in_registers - 1) / tokens_in_registers),
          shortest(all / count),
          longer(all % count) {}
};

template <class Format>
SPECTUNE_INLINE inline void add_slab(const uint8_t* slab, int columns, const Group* groups,
                                     const Turns& turns, Sums& sums, Prefetcher& prefetcher) {
    // Q8_0 needs no unpacking. For the others it pays from the third token.
    constexpr bool is_plain = Format::bits == 8;
    UnpackedGroup unpacked[slab_groups];
    if constexpr (!is_plain) {
        if (turns.tokens <= 2) {
            return add_columns_for<Format, 2>(turns.tokens, slab, columns, groups, sums[0],
                                              prefetcher);
        }
        unpack<Format>(slab, columns, unpacked);
        slab = reinterpret_cast<const uint8_t*>(unpacked);
    }
    using Source = std::conditional_t<is_plain, Format, Unpacked<Format>>;
    for (int turn = 0, first = 0; turn < turns.count; ++turn) {
        const int tokens = turns.shortest + (turn < turns.longer);
        add_columns_for<Source, tokens_in_registers>(
            tokens, slab, columns, groups + first * slab_groups, sums[first], prefetcher);
        first += tokens;
    }
}

template <class Format>
void multiply(Streams panels, int64_t columns, const Group* groups, int tokens, Sums* sums) {
    constexpr int slab_bytes =
        slab_columns / Format::block.weights * Format::block.bytes * panel_rows;
    const Turns turns(tokens);
    Prefetcher prefetcher = {panels, slab_bytes / slab_groups / turns.count};
    prefetcher.ahead.first += slab_bytes;
    for (int i = 0; i < panels.count; ++i) std::memset(sums[i], 0, tokens * sizeof sums[i][0]);
    for (; columns > 0; columns -= slab_columns) {
        for (int i = 0; i < panels.count; ++i) {
            add_slab<Format>(panels.first + i * panels.bytes_apart,
                             columns < slab_columns ? columns : slab_columns, groups, turns,
                             sums[i], prefetcher);
        }
        panels.first += slab_bytes;
        groups += tokens * slab_groups;
    }
}

template <class Format>
constexpr ProductKernel product_kernel = {quantize<Format>, multiply<Format>};

}  // namespace
}  // namespace spectune
