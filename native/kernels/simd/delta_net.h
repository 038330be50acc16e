// The inner loops of a gated delta-net's head. A row of its state depends on no other row.
#pragma once

#include "kernels/isa.h"
#include "kernels/simd/vector.h"

namespace spectune {
namespace {

constexpr int state_rows = 4;

// Running a token and replaying it both change the state by this, so they agree to the bit.
SPECTUNE_INLINE inline Floats updated(Floats state, float decay, float delta, Floats key) {
    return fma(splat(delta), key, state * decay);
}

void replay(const float* from, float* to, int size, const Update* updates, int count) {
    for (int row = 0; row < size; row += state_rows) {
        for (int at = 0; at < size; at += lanes) {
            Floats state[state_rows];
            unroll<state_rows>([&](int r) SPECTUNE_INLINE {
                const float* place = from + (row + r) * size + at;
                __builtin_prefetch(place + 2 * state_rows * size);
                state[r] = load<Floats>(place);
            });
            for (const Update* update = updates; update < updates + count; ++update) {
                const Floats key = load<Floats>(update->key + at);
                unroll<state_rows>([&](int r) SPECTUNE_INLINE {
                    state[r] = updated(state[r], update->decay, update->deltas[row + r], key);
                });
            }
            unroll<state_rows>(
                [&](int r) SPECTUNE_INLINE { store(to + (row + r) * size + at, state[r]); });
        }
    }
}

void advance(const float* from, float* to, int size, const DeltaToken& token) {
    const Update update = token.update;
    const float scale = 1 / __builtin_sqrtf(size);
    for (int row = 0; row < size; row += state_rows) {
        Floats sums[state_rows] = {};
        for (int at = 0; at < size; at += lanes) {
            const Floats key = load<Floats>(update.key + at);
            unroll<state_rows>([&](int r) SPECTUNE_INLINE {
                const float* place = from + (row + r) * size + at;
                __builtin_prefetch(place + 2 * state_rows * size);
                sums[r] = fma(load<Floats>(place), key, sums[r]);
            });
        }
        float recalled[state_rows];
        store_totals(sums, recalled);
        float deltas[state_rows];
        for (int r = 0; r < state_rows; ++r) {
            deltas[r] = (token.value[row + r] - recalled[r] * update.decay) * token.strength;
            update.deltas[row + r] = deltas[r];
            sums[r] = Floats{};
        }
        for (int at = 0; at < size; at += lanes) {
            const Floats key = load<Floats>(update.key + at);
            const Floats query = load<Floats>(token.query + at);
            unroll<state_rows>([&](int r) SPECTUNE_INLINE {
                const int place = (row + r) * size + at;
                const Floats state =
                    updated(load<Floats>(from + place), update.decay, deltas[r], key);
                store(to + place, state);
                sums[r] = fma(state, query, sums[r]);
            });
        }
        float results[state_rows];
        store_totals(sums, results);
        for (int r = 0; r < state_rows; ++r) token.result[row + r] = results[r] * scale;
    }
}

constexpr DeltaNetKernel delta_net_kernel = {replay, advance};

}  // namespace
}  // namespace spectune
