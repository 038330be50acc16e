// What a run of neighbouring tokens can see of the cache.
#pragma once

#include <vector>

#include "kernels/attention.h"

namespace spectune {

// Where the run that starts at `first` ends. Tokens of one request see nearly the same cells, and
// can share the reading of them. Another request's tokens start a new run.
int end_of_run(const Attention& attention, int first, int most_tokens);

struct Context {
    // The cells that any of the tokens sees, in an order that depends only on their contents.
    std::vector<int32_t> cells;
    // [token][cell]. Rows are padded to whole chunks, with cells that nobody sees.
    std::vector<uint16_t> mask;
    int padded_cells = 0;

    void gather(const Attention& attention, int first_token, int end_token);
};

}  // namespace spectune
