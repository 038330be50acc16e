// What a run of neighbouring tokens can see of the cache, in parts that threads can share out.
#pragma once

#include <vector>

#include "kernels/attention.h"

namespace spectune {

// Tokens of one request see nearly the same cells, and can share the reading of them.
struct TokenRun {
    int first;
    int end;
    int parts;  // How many each token's cells are dealt into.

    int tokens() const { return end - first; }
};

// A power of two, which follows from the count of cells that a token sees and from nothing else.
int parts_for(int cells);

// The run that starts at `first`. It ends where another request's tokens begin.
TokenRun run_from(const Attention& attention, int first, int most_tokens);

// Writes this thread's share of the hashes: one for each column that any token sees.
void hash_columns(const Attention& attention, const Team& team, uint32_t* hashes);

// The cells of one range of hashes that any of a run's tokens sees.
struct Part {
    // In an order that depends only on their contents.
    std::vector<int32_t> cells;
    // [token][cell]. Rows are padded to whole chunks, with cells that nobody sees.
    std::vector<uint16_t> mask;
    int padded_cells = 0;
};

// Returns the run's parts from `first_part` up to `end_part`.
std::vector<Part> gather_parts(const Attention& attention, const uint32_t* hashes,
                               const TokenRun& run, int first_part, int end_part);

}  // namespace spectune
