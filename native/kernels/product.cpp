#include "kernels/product.h"

#include <algorithm>
#include <cstring>
#include <new>

namespace spectune {
namespace {

int64_t divide_up(int64_t value, int64_t by) { return (value + by - 1) / by; }

int64_t slabs_of(const Matrix& matrix) { return divide_up(matrix.columns, slab_columns); }

}  // namespace

size_t Product::scratch_bytes(const Matrix& matrix, int64_t tokens, int threads) {
    return threads * sizeof(Cursor) + tokens * slabs_of(matrix) * slab_groups * sizeof(Group);
}

Product::Product(const Isa& isa, const Matrix& matrix, void* scratch, int threads)
    : kernel_(isa.products[static_cast<int>(matrix.type)]),
      matrix_(matrix),
      threads_(threads),
      cursors_(static_cast<Cursor*>(scratch)) {}

void Product::add(const uint8_t* weights, const std::vector<Token>& tokens) {
    // Tiles of equal size, since a small last one would wait on memory.
    const size_t count = tokens.size(), tiles = divide_up(count, tile_tokens);
    for (size_t tile = 0; tile < tiles; ++tile) {
        const size_t first = count * tile / tiles, end = count * (tile + 1) / tiles;
        tiles_.push_back({weights, tokens_.size() + first, static_cast<int>(end - first)});
    }
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
}

Group* Product::groups(const Tile& tile) const {
    auto* all = reinterpret_cast<Group*>(cursors_ + threads_);
    return all + tile.first_token * slabs_of(matrix_) * slab_groups;
}

void Product::prepare(int thread) const {
    new (&cursors_[thread].taken) std::atomic<int64_t>(0);
    for (const Tile& tile : tiles_) {
        const int64_t count = slabs_of(matrix_) * tile.tokens;
        for (int64_t at = count * thread / threads_; at < count * (thread + 1) / threads_; ++at) {
            const int64_t column = at / tile.tokens * slab_columns;
            kernel_.quantize(tokens_[tile.first_token + at % tile.tokens].activations + column,
                             std::min<int64_t>(slab_columns, matrix_.columns - column),
                             groups(tile) + at * slab_groups);
        }
    }
}

void Product::run(int thread) const {
    for (int i = 0; i < threads_; ++i) run_share((thread + i) % threads_);
}

// The share is cut into streams, and a task is one tile times the next panel of each stream.
void Product::run_share(int share) const {
    const int64_t start = matrix_.panels() * share / threads_;
    const int64_t end = matrix_.panels() * (share + 1) / threads_;
    const int64_t length = divide_up(end - start, most_streams), tasks = length * tiles_.size();
    const int64_t panel_bytes = matrix_.panel_bytes();
    std::atomic<int64_t>& taken = cursors_[share].taken;
    alignas(64) Sums sums[most_streams];
    for (int64_t task; taken < tasks && (task = taken++) < tasks;) {
        const Tile& tile = tiles_[task / length];
        const int64_t first = start + task % length;
        const int count = divide_up(end - first, length);
        kernel_.multiply({tile.weights + first * panel_bytes, count, length * panel_bytes},
                         matrix_.columns, groups(tile), tile.tokens, sums);
        for (int i = 0; i < count; ++i) {
            const int64_t row = (first + i * length) * panel_rows;
            const int64_t rows = std::min<int64_t>(panel_rows, matrix_.rows - row);
            for (int t = 0; t < tile.tokens; ++t) {
                float* results = tokens_[tile.first_token + t].results + row;
                if (rows == panel_rows) {  // A fixed size is copied inline.
                    std::memcpy(results, sums[i][t], sizeof sums[i][t]);
                } else {
                    std::copy_n(sums[i][t], rows, results);
                }
            }
        }
    }
}

}  // namespace spectune
