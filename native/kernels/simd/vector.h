// The thin layer that the kernels are written over. Arithmetic, shifts and comparisons are the
// compiler's own vector operators, and an instruction set's header adds the rest:
//
//   fma           a * b + c, rounded once
//   load_halves   one vector, from 16-bit floats
//   load_shorts   one vector, from 16-bit integers
//   load_bytes    one vector, from 8-bit integers
//   look_up       for each byte, which is below 16, that byte of a table
//   gather        for each lane, that word of a table
//   store_totals  the sums across four vectors, each added up in the same order
//   store_bytes   each lane as one byte
//   largest       of one vector's integers
//   dot           adds to each lane the products of its four weights and four activations
//   dot_pairs     where there is no `dot`: sums of two products, which saturate at 16 bits
//   add_pairs     and neighbours of those, added in 32 bits
//
// Everything in this folder has internal linkage. The linker would otherwise be free to keep one
// instruction set's copy of a function for all of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#define SPECTUNE_INLINE __attribute__((always_inline))

namespace spectune {
namespace {

constexpr int lanes = SPECTUNE_LANES;
constexpr bool has_dot = SPECTUNE_DOT;

using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));
using Words = uint32_t __attribute__((vector_size(4 * lanes)));
using Longs = uint64_t __attribute__((vector_size(4 * lanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * lanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * lanes)));
using SignedBytes = int8_t __attribute__((vector_size(4 * lanes)));
using Halves = uint16_t __attribute__((vector_size(2 * lanes)));

template <class Value>
inline Value load(const void* at) {
    Value value;
    std::memcpy(&value, at, sizeof value);
    return value;
}

template <class Value>
inline void store(void* at, Value value) {
    std::memcpy(at, &value, sizeof value);
}

// Subtracting zero, unlike adding it, changes no float, so it compiles to nothing.
inline Floats splat(float value) { return value - Floats{}; }
inline Ints splat(int32_t value) { return value - Ints{}; }
inline Words splat(uint32_t value) { return value - Words{}; }

// Adding this to a small float rounds it to an integer, which is then in the low bits.
constexpr float rounder = 0x1.8p23f;

inline Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }
inline Floats to_floats(Words ints) { return to_floats((Ints)ints); }

inline Ints larger(Ints a, Ints b) { return a > b ? a : b; }

inline Floats select(Ints when, Floats then, Floats otherwise) {
    return (Floats)((when & (Ints)then) | (~when & (Ints)otherwise));
}

// An 8-bit float has a sign, four bits of exponent and three of mantissa.
constexpr uint32_t e4m3_nan = 0x7f;

inline Floats e4m3_magnitude(Words bytes) {
    const Words bits = bytes & 127;
    const Floats normal = (Floats)((bits << 20) + (120 << 23));
    return select((Ints)bits < 8, to_floats(bits) / 512, normal);
}

// Keeps a running sum in its register. Compilers would rather multiply everything first, and spill.
template <class Vector>
SPECTUNE_INLINE inline void pin([[maybe_unused]] Vector& sum) {
#if defined(__aarch64__)
    asm volatile("" : "+w"(sum));
#elif !defined(SPECTUNE_EMULATED)
    asm volatile("" : "+v"(sum));
#endif
}

// A constant that the compiler cannot see, and so multiplies by. It would rather shift and add.
inline Words opaque(uint32_t value) {
    asm("" : "+r"(value));
    return splat(value);
}

// Calls `body(i)` for each i below `count`, with i known at compile time.
template <class Body, int... indices>
SPECTUNE_INLINE inline void unroll([[maybe_unused]] Body body,
                                   std::integer_sequence<int, indices...>) {
    (body(std::integral_constant<int, indices>{}), ...);
}

template <int count, class Body>
SPECTUNE_INLINE inline void unroll(Body body) {
    unroll(body, std::make_integer_sequence<int, count>{});
}

// Covers `count` items with calls of `body(first, size)`, each as large as it can be up to `most`.
template <int most, class Body>
SPECTUNE_INLINE inline void in_tiles(int count, Body body, int first = 0) {
    for (; first + most <= count; first += most) body(first, std::integral_constant<int, most>{});
    if constexpr (most > 1) in_tiles<most - 1>(count, body, first);
}

SPECTUNE_INLINE inline void prefetch(const uint8_t* at, bool to_first_cache) {
    if (to_first_cache) {
        __builtin_prefetch(at, 0, 3);
    } else {
        __builtin_prefetch(at, 0, 2);
    }
}

}  // namespace
}  // namespace spectune

#if SPECTUNE_LANES == 16
#include "kernels/simd/avx512.h"
#elif SPECTUNE_LANES == 8
#include "kernels/simd/avx2.h"
#else
#include "kernels/simd/neon.h"
#endif
