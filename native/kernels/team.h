// The threads that carry out one operation together.
#pragma once

#include <cstdint>

namespace spectune {

struct Team {
    int thread;
    int threads;
    void* scratch;  // They share it.
    void (*barrier)(void* pool);
    void* pool;

    // Returns once all of them have called it.
    void meet() const { barrier(pool); }

    // This thread's share of so many items.
    int64_t first_of(int64_t items) const { return items * thread / threads; }
    int64_t end_of(int64_t items) const { return items * (thread + 1) / threads; }
};

constexpr int64_t divide_up(int64_t value, int64_t by) { return (value + by - 1) / by; }
constexpr int64_t round_up(int64_t value, int64_t to) { return divide_up(value, to) * to; }

// The first place from `start` on that suits a `Value`.
template <class Value>
Value* aligned(void* start, int64_t alignment = alignof(Value)) {
    return reinterpret_cast<Value*>(round_up(reinterpret_cast<intptr_t>(start), alignment));
}

}  // namespace spectune
