// How the products read their weights from memory.
#pragma once

namespace spectune {

// A core reads memory faster from a few distant places at once than from one. So a kernel
// takes several panels, evenly spaced.
constexpr int most_streams = 3;

// How this CPU reads memory fastest. No result depends on it.
struct Reading {
    int streams;
    bool prefetches_to_first_cache;  // Or else to the second.
    int float_bytes_ahead;           // How far along a row of floats a few tokens prefetch.
};

const Reading& best_reading();

}  // namespace spectune
