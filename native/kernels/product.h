// Packed weights times tokens' activations, shared out among threads.
#pragma once

#include <atomic>
#include <vector>

#include "kernels/isa.h"

namespace spectune {

struct Token {
    const float* activations;  // One for each column.
    float* results;            // One for each row.
};

// Every thread builds the same one, calls `prepare`, waits for the others, and calls `run`.
class Product {
  public:
    static size_t scratch_bytes(const Matrix& matrix, int64_t tokens, int threads);

    // The threads share `scratch`.
    Product(const Isa& isa, const Matrix& matrix, void* scratch, int threads);

    // These tokens meet these weights. A mixture of experts calls it once for each expert.
    void add(const uint8_t* weights, const std::vector<Token>& tokens);

    void prepare(int thread) const;

    // Each thread has a share of the panels, which it reads in order. When that is done it helps
    // with the others' shares, so a fast core makes up for a slow one.
    void run(int thread) const;

  private:
    struct Tile {
        const uint8_t* weights;
        size_t first_token;
        int tokens;
    };

    // How many of a share's tasks are taken. It has a cache line to itself.
    struct Cursor {
        std::atomic<int64_t> taken;
        char padding[120];
    };

    Group* groups(const Tile& tile) const;
    void run_share(int share) const;

    const ProductKernel& kernel_;
    Matrix matrix_;
    int threads_;
    Cursor* cursors_;
    std::vector<Token> tokens_;
    std::vector<Tile> tiles_;
};

}  // namespace spectune
