// A panel of quantised weights times a tile of tokens.
//
// A few tokens' sums are held in registers while the weights pass by. More tokens take turns on a
// slab of the panel that stays in the CPU's first cache, unpacked once for all of them. Either way
// a token's sum takes the same steps in the same order.
#pragma once

#include "kernels/simd/quantize.h"
#include "kernels/simd/unpack.h"
#include "kernels/team.h"

namespace spectune {
namespace {

template <class Shape>
constexpr int tokens_in_registers = lanes == 16                           ? 8
                                    : lanes == 4 || Shape::run_words == 2 ? 4
                                                                          : 5;

// Asks for each stream's next slab, a little at a time and in turn, while the arithmetic runs.
struct Prefetcher {
    Streams ahead;
    int64_t bytes_left;  // In these panels. Then it moves on to the next task's.
    const Streams* next;
    int64_t bytes_a_step;
    bool to_first_cache;
    int stream = 0;

    SPECTUNE_INLINE void step() {
        const uint8_t* wanted = ahead.first + stream * ahead.bytes_apart;
        for (int64_t at = 0; at < bytes_a_step; at += cache_line_bytes) {
            prefetch(wanted + at, to_first_cache);
        }
        if (++stream < ahead.count) return;
        stream = 0;
        advance(bytes_a_step);
    }

    SPECTUNE_INLINE void advance(int64_t bytes) {
        ahead.first += bytes;
        bytes_left -= bytes;
        if (bytes_left > 0) return;
        ahead = *next;
        bytes_left = INT64_MAX;
    }
};

// Calls `body(token, vector of rows)` for each sum in registers.
template <int tokens, class Body>
SPECTUNE_INLINE inline void for_each_sum(Body body) {
    unroll<tokens * panel_vectors>(
        [&](int at) SPECTUNE_INLINE { body(at / panel_vectors, at % panel_vectors); });
}

// The products of one part of a group, in integers, with the weights' zero taken away.
template <class Shape, int part, int tokens, class Source>
SPECTUNE_INLINE inline void sum_products(const Source* weights, const Group* group,
                                         Ints (&sums)[tokens][panel_vectors]) {
    constexpr int runs = Shape::runs / Shape::parts;
    [[maybe_unused]] Shorts pairs[tokens][panel_vectors];
    const auto add_word = [&](int run, int step, int t, int v) SPECTUNE_INLINE {
        const Group& token = group[t * slab_groups];
        const int i = run * Shape::run_words + step;
        const Words offset = Shape::has_zero ? splat(token.offsets[run]) : Words{};
#if SPECTUNE_DOT
        if (step == 0) sums[t][v] = (Ints)offset;
        sums[t][v] = dot(sums[t][v], weights[v].word(i), splat(token.words[i]));
#else
        if (step == 0) pairs[t][v] = (Shorts)offset;
        pairs[t][v] += dot_pairs(weights[v].word(i), splat(token.words[i]));
        pin(pairs[t][v]);
        if (step + 1 < Shape::run_words) return;
        if (run % runs == 0) sums[t][v] = Ints{};
        sums[t][v] += add_pairs(pairs[t][v]);
        pin(sums[t][v]);
#endif
    };
    // A run of two words keeps them in registers, and a longer one keeps its 16-bit sums there.
    constexpr int words_held = Shape::run_words == 2 ? 2 : 1;
    unroll<runs * Shape::run_words / words_held>([&](int at) SPECTUNE_INLINE {
        const int run = part * runs + at * words_held / Shape::run_words;
        const int step = at * words_held % Shape::run_words;
        for_each_sum<tokens>([&](int t, int v) SPECTUNE_INLINE {
            unroll<words_held>([&](int i) SPECTUNE_INLINE { add_word(run, step + i, t, v); });
        });
    });
}

template <class Shape, int tokens, class Source>
SPECTUNE_INLINE inline void add_group(const Source* weights, const Group* group,
                                      Floats (&totals)[tokens][panel_vectors]) {
    Floats scaled[tokens][panel_vectors];
    unroll<Shape::parts>([&](auto part) SPECTUNE_INLINE {
        Ints sums[tokens][panel_vectors];
        sum_products<Shape, part>(weights, group, sums);
        for_each_sum<tokens>([&](int t, int v) SPECTUNE_INLINE {
            const Group& token = group[t * slab_groups];
            const Floats sum = to_floats(sums[t][v]);
            const Floats scale = weights[v].scale(part);
            Floats value = part ? fma(sum, scale, scaled[t][v]) : sum * scale;
            if constexpr (Shape::has_minimum) {
                value = fma(weights[v].minimum(part), splat(token.sums[part]), value);
            }
            scaled[t][v] = value;
            if (part + 1 == Shape::parts) {
                totals[t][v] = fma(value, splat(token.scale), totals[t][v]);
            }
        });
    });
}

template <class Shape, class Source, int tokens>
__attribute__((noinline)) void add_columns(const uint8_t* __restrict panel, int64_t columns,
                                           const Group* __restrict group, float* __restrict sums,
                                           Prefetcher& shared) {
    Prefetcher prefetcher = shared;
    Floats totals[tokens][panel_vectors];
    for_each_sum<tokens>([&](int t, int v) SPECTUNE_INLINE {
        totals[t][v] = load<Floats>(sums + t * panel_rows + v * lanes);
    });
    for_each_group<Source>(panel, columns, [&](const Source* weights) SPECTUNE_INLINE {
        prefetcher.step();
        add_group<Shape, tokens>(weights, group++, totals);
    });
    for_each_sum<tokens>([&](int t, int v) SPECTUNE_INLINE {
        store(sums + t * panel_rows + v * lanes, totals[t][v]);
    });
    shared = prefetcher;
}

// Every number of tokens has its own instance.
template <class Shape, class Source, int most, class... Arguments>
SPECTUNE_INLINE inline void add_columns_for(int tokens, Arguments&&... arguments) {
    unroll<most>([&](auto i) SPECTUNE_INLINE {
        if (tokens == i + 1) add_columns<Shape, Source, i + 1>(arguments...);
    });
}

// How tokens take turns on a slab: as few turns as the registers allow, and nearly equal ones.
struct Turns {
    int tokens, count, shortest, longer;

    Turns(int all, int most)
        : tokens(all), count((all + most - 1) / most), shortest(all / count), longer(all % count) {}
};

template <class Source>
SPECTUNE_INLINE inline void add_slab(const uint8_t* slab, int columns, const Group* groups,
                                     const Turns& turns, Sums& sums, Prefetcher& prefetcher) {
    using Shape = ShapeOf<Source>;
    // Bytes need no unpacking. For most other weights it pays once the sums crowd the registers.
    constexpr bool is_plain = Source::type->bytes() > Source::type->weights;
    constexpr int most_direct = Source::is_coded ? 0 : Shape::runs > 1 ? 2 : 4;
    UnpackedGroup unpacked[slab_groups];
    if constexpr (!is_plain) {
        if (turns.tokens <= most_direct) {
            return add_columns_for<Shape, Source, most_direct>(turns.tokens, slab, columns, groups,
                                                               sums[0], prefetcher);
        }
        unpack<Source>(slab, columns, unpacked);
        slab = reinterpret_cast<const uint8_t*>(unpacked);
    }
    using Ready = std::conditional_t<is_plain, Source, Unpacked>;
    for (int turn = 0, first = 0; turn < turns.count; ++turn) {
        const int tokens = turns.shortest + (turn < turns.longer);
        add_columns_for<Shape, Ready, tokens_in_registers<Shape>>(
            tokens, slab, columns, groups + first * slab_groups, sums[first], prefetcher);
        first += tokens;
    }
}

template <class Source>
void multiply(const ProductTask& task, Sums* sums) {
    constexpr Type type = *Source::type;
    constexpr int slab_bytes = slab_columns / type.weights * type.bytes() * panel_rows;
    const int64_t panel_bytes = task.columns / type.weights * type.bytes() * panel_rows;
    const Turns turns(task.tokens, tokens_in_registers<ShapeOf<Source>>);
    const int steps = slab_groups * turns.count;
    Prefetcher prefetcher = {task.panels, panel_bytes, &task.next, divide_up(slab_bytes, steps),
                             task.reading.prefetches_to_first_cache};
    prefetcher.advance(slab_bytes);
    Streams panels = task.panels;
    for (int i = 0; i < panels.count; ++i) std::memset(sums[i], 0, task.tokens * sizeof sums[i][0]);
    auto* groups = static_cast<const Group*>(task.activations);
    for (int64_t columns = task.columns; columns > 0; columns -= slab_columns) {
        for (int i = 0; i < panels.count; ++i) {
            add_slab<Source>(panels.first + i * panels.bytes_apart,
                             columns < slab_columns ? columns : slab_columns, groups, turns,
                             sums[i], prefetcher);
        }
        panels.first += slab_bytes;
        groups += task.tokens * slab_groups;
    }
}

}  // namespace
}  // namespace spectune
