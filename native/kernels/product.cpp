#include "kernels/product.h"

#include <algorithm>
#include <cstring>
#include <new>

namespace spectune {
namespace {

constexpr int least_tasks_a_thread = 4;
constexpr int parts_of_what_is_left = 4;

int64_t slabs_of(const Matrix& matrix) { return divide_up(matrix.columns, slab_columns); }

// What one token's activations take for one slab, once they are prepared.
size_t slab_bytes(const Matrix& matrix) {
    return matrix.type->is_float() ? slab_columns * sizeof(float) : slab_groups * sizeof(Group);
}

}  // namespace

size_t Product::scratch_bytes(const Matrix& matrix, int64_t tokens, int threads) {
    return (threads + 1) * sizeof(Cursor) + tokens * slabs_of(matrix) * slab_bytes(matrix);
}

Product::Product(const Isa& isa, const Matrix& matrix, const uint8_t* weights, const Team& team)
    : kernel_(isa.products[matrix.type - types]),
      matrix_(matrix),
      weights_(weights),
      team_(team),
      cursors_(aligned<Cursor>(team.scratch)) {}

void Product::add(int64_t first_row, const std::vector<Token>& tokens) {
    const size_t count = tokens.size();
    // Tiles of equal size, since a small last one would wait on memory.
    const size_t tiles = divide_up(count, tile_tokens);
    for (size_t tile = 0; tile < tiles; ++tile) {
        const size_t first = count * tile / tiles;
        const size_t end = count * (tile + 1) / tiles;
        tiles_.push_back({first_row, tokens_.size() + first, static_cast<int>(end - first)});
    }
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
}

void Product::run() {
    int64_t most_panels = 0;
    for (const Tile& tile : tiles_) most_panels = std::max(most_panels, panels(tile));
    const int64_t panels_a_thread = most_panels * tiles_.size() / team_.threads;
    const int stream_count =
        std::clamp<int64_t>(panels_a_thread / least_tasks_a_thread, 1, best_reading().streams);
    tasks_a_tile_ = divide_up(most_panels, stream_count);

    new (&cursors_[team_.thread].taken) std::atomic<int64_t>(first_task(team_.thread));
    prepare();
    team_.meet();
    for (int i = 0; i < team_.threads; ++i) run_share((team_.thread + i) % team_.threads);
}

// Taking tasks waits for the last ones' results to be stored. So a part of what is left is taken at
// once, which comes down to single tasks at the end.
void Product::run_share(int share) const {
    const int64_t end = first_task(share + 1);
    std::atomic<int64_t>& taken = cursors_[share].taken;
    for (int64_t left; (left = end - taken) > 0;) {
        const int64_t count = divide_up(left, parts_of_what_is_left);
        const int64_t first = taken.fetch_add(count);
        for (int64_t task = first; task < std::min(end, first + count); ++task) run_task(task);
    }
}

uint8_t* Product::activations(const Tile& tile) const {
    auto* all = reinterpret_cast<uint8_t*>(cursors_ + team_.threads);
    return all + tile.first_token * slabs_of(matrix_) * slab_bytes(matrix_);
}

// A matrix of a stack may start in the middle of a panel.
int Product::skipped_rows(const Tile& tile) const {
    return matrix_.type->is_float() ? 0 : tile.first_row % panel_rows;
}

int64_t Product::panels(const Tile& tile) const {
    return divide_up(skipped_rows(tile) + matrix_.rows, panel_rows);
}

// A tile's panels are cut into streams, and a task is the next panel of each.
Streams Product::streams(int64_t task) const {
    const Tile& tile = tiles_[task / tasks_a_tile_];
    const int64_t panel = task % tasks_a_tile_;
    const int64_t row = tile.first_row - skipped_rows(tile) + panel * panel_rows;
    const int count = divide_up(panels(tile) - panel, tasks_a_tile_);
    const int64_t bytes_apart = tasks_a_tile_ * matrix_.panel_bytes();
    return {weights_ + row * matrix_.row_bytes(), count, bytes_apart};
}

int64_t Product::first_task(int share) const {
    return tasks_a_tile_ * tiles_.size() * share / team_.threads;
}

void Product::prepare() const {
    const int64_t slabs = slabs_of(matrix_);
    const int64_t first = team_.first_of(slabs * tokens_.size());
    const int64_t end = team_.end_of(slabs * tokens_.size());
    for (const Tile& tile : tiles_) {
        const int64_t start = slabs * tile.first_token;
        const int64_t stop = std::min(end - start, slabs * tile.tokens);
        for (int64_t at = std::max<int64_t>(first - start, 0); at < stop; ++at) {
            const int64_t column = at / tile.tokens * slab_columns;
            kernel_.prepare(tokens_[tile.first_token + at % tile.tokens].activations + column,
                            std::min<int64_t>(slab_columns, matrix_.columns - column),
                            activations(tile) + at * slab_bytes(matrix_));
        }
    }
}

void Product::run_task(int64_t task) const {
    const Tile& tile = tiles_[task / tasks_a_tile_];
    const Streams panels = streams(task);
    const Streams next = streams(std::min(task + 1, first_task(team_.threads) - 1));
    const uint8_t* last_row = weights_ + (tile.first_row + matrix_.rows - 1) * matrix_.row_bytes();
    alignas(64) Sums sums[most_streams];
    kernel_.multiply(
        {panels, next, last_row, matrix_.columns, activations(tile), tile.tokens, best_reading()},
        sums);

    for (int i = 0; i < panels.count; ++i) {
        const int64_t panel = task % tasks_a_tile_ + i * tasks_a_tile_;
        const int64_t row = panel * panel_rows - skipped_rows(tile);
        const int64_t first_lane = std::max<int64_t>(-row, 0);
        const int64_t count = std::min<int64_t>(panel_rows, matrix_.rows - row) - first_lane;
        for (int t = 0; t < tile.tokens; ++t) {
            float* results = tokens_[tile.first_token + t].results + (row + first_lane);
            if (count == panel_rows) {  // A fixed size is copied inline.
                std::memcpy(results, sums[i][t], sizeof sums[i][t]);
            } else {
                std::copy_n(sums[i][t] + first_lane, count, results);
            }
        }
    }
}

}  // namespace spectune
