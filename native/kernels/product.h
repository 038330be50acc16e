// Weights times tokens' activations, shared out among threads.
#pragma once

#include <atomic>
#include <vector>

#include "kernels/isa.h"
#include "kernels/team.h"

namespace spectune {

struct Token {
    const float* activations;  // One for each column.
    float* results;            // One for each row.
};

// Every thread of a team builds the same one, and runs it.
class Product {
  public:
    static size_t scratch_bytes(const Matrix& matrix, int64_t tokens, int threads);

    // `matrix` is the shape that each token meets, which may be only some rows of `weights`.
    Product(const Isa& isa, const Matrix& matrix, const uint8_t* weights, const Team& team);

    // These tokens meet the rows from `first_row` on. It is called once for each of a stack's
    // matrices, or of the experts that are awake.
    void add(int64_t first_row, const std::vector<Token>& tokens);

    // Each thread has a share of the tasks, which it takes in order. When that is done it helps
    // with the others' shares, so a fast core makes up for a slow one.
    void run();

  private:
    struct Tile {
        int64_t first_row;
        size_t first_token;
        int tokens;
    };

    // How many of a share's tasks are taken. It has a cache line to itself.
    struct alignas(128) Cursor {
        std::atomic<int64_t> taken;
    };

    uint8_t* activations(const Tile& tile) const;
    int skipped_rows(const Tile& tile) const;
    int64_t panels(const Tile& tile) const;
    Streams streams(int64_t task) const;
    int64_t first_task(int share) const;
    void prepare() const;
    void run_share(int share) const;
    void run_task(int64_t task) const;

    const ProductKernel& kernel_;
    Matrix matrix_;
    const uint8_t* weights_;
    Team team_;
    Cursor* cursors_;
    std::vector<Token> tokens_;
    std::vector<Tile> tiles_;
    int64_t tasks_a_tile_ = 0;
};

}  // namespace spectune
