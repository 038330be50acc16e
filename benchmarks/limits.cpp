// What one core can do at best with one instruction set, for benchmarks/kernels.py.
#include "kernels/simd/product.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace spectune;

// Reads memory from several places at once, and does next to nothing with it.
EXPORT uint32_t read_all(const uint8_t* bytes, int64_t count, int streams) {
    Words seen = {};
    // Streams a power of two apart would fight over the same sets of the cache.
    const int64_t length = (count / streams / cache_line_bytes - 37) * cache_line_bytes;
    for (int64_t at = 0; at < length; at += cache_line_bytes) {
        for (int i = 0; i < streams; ++i) {
            __builtin_prefetch(bytes + i * length + at + 16 * cache_line_bytes);
            seen |= load<Words>(bytes + i * length + at);
        }
    }
    return seen[0];
}

// Multiplies and adds bytes that are already in registers. Returns how many products that was.
// Without a dot instruction it uses the shortest sequence: 16-bit sums, which need narrow weights.
EXPORT int64_t multiply_all(int64_t rounds, bool is_8_bits) {
    constexpr int chains = 10;
    const auto repeat = [rounds](auto step) {
        Words weights = splat(1u), activations = splat(2u);
        Ints sums[chains] = {};
        pin(activations);
        for (int64_t round = 0; round < rounds; ++round) {
            unroll<chains>([&](int i) SPECTUNE_INLINE {
                pin(weights);
                Ints sum = step(sums[i], weights, activations);
                pin(sum);
                sums[i] = sum;
            });
        }
    };
#if SPECTUNE_DOT
    static_cast<void>(is_8_bits);
    repeat([](Ints sum, Words w, Words a) { return dot(sum, w, a); });
#else
    if (is_8_bits) {
        repeat([](Ints sum, Words w, Words a) { return sum + add_pairs(dot_pairs(w, a)); });
    } else {
        repeat([](Ints sum, Words w, Words a) { return (Ints)((Shorts)sum + dot_pairs(w, a)); });
    }
#endif
    return rounds * chains * sizeof(Words);
}
