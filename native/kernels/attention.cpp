#include "kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "kernels/context.h"

namespace spectune {
namespace {

// A row is one token's query for one head. This many share the conversion of a chunk to floats.
constexpr int most_rows = 48;
constexpr size_t cache_line_bytes = 64;

int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }

// Floats that start on a cache line, and are kept from one call to the next.
class Buffer {
  public:
    float* reserve(size_t count) {
        size_t room = count * sizeof(float) + cache_line_bytes;
        if (memory_.size() < room) memory_ = std::vector<uint8_t>(room + room / 4);
        void* start = memory_.data();
        return static_cast<float*>(
            std::align(cache_line_bytes, count * sizeof(float), start, room));
    }

    float* zeros(size_t count) { return std::fill_n(reserve(count), count, 0.f) - count; }

  private:
    std::vector<uint8_t> memory_;
};

// Asks for rows of the cache in the order of memory, where a cell's heads lie side by side.
struct Prefetcher {
    const Cache& cache;
    const std::vector<int32_t>& cells;
    int first_head, end_head;
    size_t at = 0;
    int head = first_head;

    void step() {
        if (at == cells.size()) return;
        for (size_t byte = 0; byte < cache.row_bytes; byte += cache_line_bytes) {
            __builtin_prefetch(cache.at(cells[at], head) + byte, 0, 2);
        }
        if (++head < end_head) return;
        head = first_head;
        ++at;
    }
};

// Some heads of one run of tokens. Rows go head by head, so those that share keys lie together.
class Task {
  public:
    Task(const AttentionKernel& kernel, const Attention& attention, const Context& context,
         int first_token, int end_token, int first_head, int end_head)
        : kernel_(kernel),
          attention_(attention),
          context_(context),
          first_token_(first_token),
          tokens_(end_token - first_token),
          first_head_(first_head),
          end_head_(end_head),
          rows_(tokens_ * (end_head - first_head)),
          // Rows a power of two apart would all fall in one set of the CPU's cache.
          stride_(context.padded_cells + cache_line_bytes / sizeof(float)) {}

    void run() const {
        thread_local Buffer buffer;
        float* scores = buffer.reserve(rows_ * stride_);
        float totals[most_rows];
        score(scores);
        for (int row = 0; row < rows_; ++row) totals[row] = soften(row, scores + row * stride_);
        blend(scores, totals);
    }

  private:
    int token(int row) const { return first_token_ + row % tokens_; }
    int head(int row) const { return first_head_ + row / tokens_; }

    void score(float* scores) const {
        thread_local Buffer buffer;
        const int size = round_up(attention_.keys.size, kernel_.key_multiple);
        float* queries = buffer.zeros(rows_ * size);
        const float scale = attention_.scale / (attention_.softcap ? attention_.softcap : 1);
        for (int row = 0; row < rows_; ++row) {
            auto query =
                reinterpret_cast<const float*>(attention_.queries.at(token(row), head(row)));
            std::transform(query, query + attention_.queries.size, queries + row * size,
                           [scale](float value) { return value * scale; });
        }
        for_each_chunk(attention_.keys, size, [&](int cell, int row, int rows, const float* keys) {
            kernel_.score(queries + row * size, rows, keys, size, scores + row * stride_ + cell,
                          stride_);
        });
    }

    float soften(int row, float* scores) const {
        const int64_t cells = context_.padded_cells;
        if (const float cap = attention_.softcap) {
            for (int64_t at = 0; at < cells; ++at) scores[at] = cap * std::tanh(scores[at]);
        }
        const float sink = attention_.sinks ? attention_.sinks[head(row)] : -INFINITY;
        return kernel_.soften(scores, context_.mask.data() + row % tokens_ * cells, cells, sink);
    }

    void blend(const float* weights, const float* totals) const {
        thread_local Buffer buffer;
        const int size = round_up(attention_.values.size, kernel_.value_multiple);
        float* sums = buffer.zeros(rows_ * size);
        for_each_chunk(attention_.values, size,
                       [&](int cell, int row, int rows, const float* values) {
                           kernel_.blend(weights + row * stride_ + cell, stride_, rows, values,
                                         size, sums + row * size);
                       });
        for (int row = 0; row < rows_; ++row) {
            const float share = totals[row] ? 1 / totals[row] : 0;
            std::transform(sums + row * size, sums + row * size + attention_.values.size,
                           reinterpret_cast<float*>(attention_.results.at(token(row), head(row))),
                           [share](float sum) { return sum * share; });
        }
    }

    // Calls `use(first cell, first row, rows, floats)` for each chunk and each head of the cache.
    template <class Use>
    void for_each_chunk(const Cache& cache, int size, Use use) const {
        thread_local Buffer buffer;
        float* floats = buffer.zeros(chunk_cells * size);
        const int count = context_.cells.size(), sharing = attention_.queries.heads / cache.heads;
        const int first_source = first_head_ / sharing, end_source = (end_head_ - 1) / sharing + 1;
        Prefetcher prefetcher = {cache, context_.cells, first_source, end_source};
        for (int row = 0; row < chunk_cells * (end_source - first_source); ++row) prefetcher.step();
        for (int first = 0; first < count; first += chunk_cells) {
            for (int source = first_source; source < end_source; ++source) {
                for (int at = first; at < std::min(count, first + chunk_cells); ++at) {
                    prefetcher.step();
                    cache.to_floats(cache.at(context_.cells[at], source),
                                    floats + (at - first) * size, cache.size);
                }
                const int from = std::max(first_head_, source * sharing);
                const int to = std::min(end_head_, (source + 1) * sharing);
                use(first, (from - first_head_) * tokens_, (to - from) * tokens_, floats);
            }
        }
    }

    const AttentionKernel& kernel_;
    const Attention& attention_;
    const Context& context_;
    int first_token_, tokens_, first_head_, end_head_, rows_;
    int64_t stride_;
};

}  // namespace

void attend(const Isa& isa, const Attention& attention, int thread, int threads) {
    thread_local Context context;
    const int heads = attention.queries.heads;
    for (int first = 0, end; first < attention.tokens; first = end) {
        end = end_of_run(attention, first, most_rows);
        // Where the heads do not divide evenly, threads take turns at the odd ones.
        const int share = thread = (thread + 1) % threads;
        const int first_head = heads * share / threads, end_head = heads * (share + 1) / threads;
        if (first_head == end_head) continue;
        context.gather(attention, first, end);
        const int step = most_rows / (end - first);
        for (int head = first_head; head < end_head; head += step) {
            Task(isa.attention, attention, context, first, end, head,
                 std::min(end_head, head + step))
                .run();
        }
    }
}

}  // namespace spectune
