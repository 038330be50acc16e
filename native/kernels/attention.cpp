#include "kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "kernels/context.h"

namespace spectune {
namespace {

// This many rows share the conversion of a chunk to floats.
constexpr int most_rows = 48;
// Up to this many convert it as they go, which spreads the reading of memory over the arithmetic.
constexpr int most_in_place_rows = 16;
// More are taken in groups of this many, with some of the next chunk prefetched before each.
constexpr int group_rows = 12;
// Heads are taken in rounds, so that no more than this many parts of rows wait to be merged.
constexpr int most_partials = 8192;

// What one part of the cells gives one row: a peak, a total, and then the weighted values' sums.
class Partials {
  public:
    static constexpr int sums_at = cache_line_bytes / sizeof(float);
    static int64_t floats(int value_size) { return sums_at + round_up(value_size, sums_at); }

    Partials(float* memory, const Attention& attention, const TokenRun& run, int first_head)
        : memory_(memory),
          floats_(floats(attention.values.size)),
          run_(run),
          first_head_(first_head) {}

    float* at(int token, int head, int part) const {
        const int64_t row = (head - first_head_) * run_.tokens() + token - run_.first;
        return memory_ + (row * run_.parts + part) * floats_;
    }

  private:
    float* memory_;
    int64_t floats_;
    TokenRun run_;
    int first_head_;
};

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

// Lists the rows to prefetch, in the order of memory, where a cell's heads lie side by side.
struct RowsAhead {
    const Cache& cache;
    const std::vector<int32_t>& cells;
    int first_head, end_head;
    size_t at = 0;
    int head = first_head;

    // After the last cell, it repeats that one.
    const uint8_t* next() {
        const uint8_t* row = cache.at(cells[at], head);
        if (++head == end_head) {
            head = first_head;
            at = std::min(at + 1, cells.size() - 1);
        }
        return row;
    }

    void prefetch(int rows) {
        for (int count = 0; count < rows; ++count) {
            const uint8_t* row = next();
            for (size_t byte = 0; byte < cache.row_bytes; byte += cache_line_bytes) {
                __builtin_prefetch(row + byte, 0, 2);
            }
        }
    }
};

// Some heads of one run of tokens, over one part of the cells. Rows go head by head, so those that
// share keys lie together.
class Task {
  public:
    Task(const AttentionKernel& kernel, const Attention& attention, const TokenRun& run,
         const Part& part, int first_head, int end_head)
        : kernel_(kernel),
          attention_(attention),
          part_(part),
          first_token_(run.first),
          tokens_(run.tokens()),
          first_head_(first_head),
          end_head_(end_head),
          rows_(tokens_ * (end_head - first_head)),
          // Rows a power of two apart would all fall in one set of the CPU's cache.
          stride_(part.padded_cells + cache_line_bytes / sizeof(float)) {}

    void run(const Partials& partials, int part_number) const {
        thread_local Buffer buffer;
        float* scores = buffer.reserve(rows_ * stride_);
        score(scores);
        float* outputs[most_rows];
        for (int row = 0; row < rows_; ++row) {
            const Softened softened = soften(row, scores + row * stride_);
            outputs[row] = partials.at(token(row), head(row), part_number);
            outputs[row][0] = softened.peak;
            outputs[row][1] = softened.total;
        }
        blend(scores, outputs);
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
        const auto on_floats = [&](int cell, int row, int rows, const float* keys) {
            kernel_.score(queries + row * size, rows, keys, size, scores + row * stride_ + cell,
                          stride_);
        };
        const auto on_halves = [&](int cell, int row, int rows, const HalfChunk& keys) {
            kernel_.score_halves(queries + row * size, rows, keys, size,
                                 scores + row * stride_ + cell, stride_);
        };
        for_each_chunk(attention_.keys, size, on_floats, on_halves);
    }

    Softened soften(int row, float* scores) const {
        const int64_t cells = part_.padded_cells;
        if (const float cap = attention_.softcap) {
            for (int64_t at = 0; at < cells; ++at) scores[at] = cap * std::tanh(scores[at]);
        }
        return kernel_.soften(scores, part_.mask.data() + row % tokens_ * cells, cells);
    }

    void blend(const float* weights, float* const* outputs) const {
        thread_local Buffer buffer;
        const int size = round_up(attention_.values.size, kernel_.value_multiple);
        float* sums = buffer.zeros(rows_ * size);
        const auto on_floats = [&](int cell, int row, int rows, const float* values) {
            kernel_.blend(weights + row * stride_ + cell, stride_, rows, values, size,
                          sums + row * size);
        };
        const auto on_halves = [&](int cell, int row, int rows, const HalfChunk& values) {
            kernel_.blend_halves(weights + row * stride_ + cell, stride_, rows, values, size,
                                 sums + row * size);
        };
        for_each_chunk(attention_.values, size, on_floats, on_halves);
        for (int row = 0; row < rows_; ++row) {
            std::copy_n(sums + row * size, attention_.values.size,
                        outputs[row] + Partials::sums_at);
        }
    }

    // Calls one of the two with (first cell, first row, rows, chunk), for each chunk and each head
    // of the cache.
    template <class OnFloats, class OnHalves>
    void for_each_chunk(const Cache& cache, int size, OnFloats on_floats,
                        OnHalves on_halves) const {
        if (part_.cells.empty()) return;
        thread_local Buffer buffer;
        float* floats = buffer.zeros(chunk_cells * size);
        const bool is_plain = cache.to_floats == kernel_.widen && cache.size == size;
        const int count = part_.cells.size(), sharing = attention_.queries.heads / cache.heads;
        const int first_source = first_head_ / sharing, end_source = (end_head_ - 1) / sharing + 1;
        RowsAhead ahead = {cache, part_.cells, first_source, end_source};
        ahead.prefetch(chunk_cells * (end_source - first_source));
        for (int first = 0; first < count; first += chunk_cells) {
            for (int source = first_source; source < end_source; ++source) {
                const int from = std::max(first_head_, source * sharing);
                const int to = std::min(end_head_, (source + 1) * sharing);
                const int first_row = (from - first_head_) * tokens_;
                const int rows = (to - from) * tokens_;
                if (is_plain && rows <= most_in_place_rows) {
                    on_halves(first, first_row, rows, in_place(ahead, first, source));
                    continue;
                }
                widen(cache, first, source, floats, size);
                int prefetched = 0;
                for (int row = 0; row < rows; row += group_rows) {
                    const int end = std::min(rows, row + group_rows);
                    ahead.prefetch(chunk_cells * end / rows - prefetched);
                    prefetched = chunk_cells * end / rows;
                    on_floats(first, first_row + row, end - row, floats);
                }
            }
        }
    }

    // The last cell stands in for the padding, which nobody sees.
    HalfChunk in_place(RowsAhead& ahead, int first, int head) const {
        const int last = part_.cells.size() - 1;
        HalfChunk chunk;
        for (int at = 0; at < chunk_cells; ++at) {
            chunk.rows[at] = ahead.cache.at(part_.cells[std::min(first + at, last)], head);
            chunk.ahead[at] = ahead.next();
        }
        return chunk;
    }

    void widen(const Cache& cache, int first, int head, float* floats, int size) const {
        const int end = std::min<int>(part_.cells.size(), first + chunk_cells);
        for (int at = first; at < end; ++at) {
            cache.to_floats(cache.at(part_.cells[at], head), floats + (at - first) * size,
                            cache.size);
        }
    }

    const AttentionKernel& kernel_;
    const Attention& attention_;
    const Part& part_;
    int first_token_, tokens_, first_head_, end_head_, rows_;
    int64_t stride_;
};

// Puts one row's parts together, in their order.
void merge(const Attention& attention, const Partials& partials, int parts, int token, int head) {
    const float sink = attention.sinks ? attention.sinks[head] : -INFINITY;
    float peak = sink;
    for (int part = 0; part < parts; ++part) {
        peak = std::max(peak, partials.at(token, head, part)[0]);
    }

    const int size = attention.values.size;
    auto* result = reinterpret_cast<float*>(attention.results.at(token, head));
    std::fill_n(result, size, 0.f);
    float total = std::exp(sink - peak);
    for (int part = 0; part < parts; ++part) {
        const float* partial = partials.at(token, head, part);
        const float weight = std::exp(partial[0] - peak);
        total += weight * partial[1];
        for (int at = 0; at < size; ++at) result[at] += weight * partial[Partials::sums_at + at];
    }
    const float share = total ? 1 / total : 0;
    for (int at = 0; at < size; ++at) result[at] *= share;
}

// Threads share out each round's pairs of a part and a head, part by part. So a thread gathers only
// its own parts, and threads that share a head of the cache read different cells of it.
void attend_run(const AttentionKernel& kernel, const Attention& attention, const TokenRun& run,
                const Team& team, const uint32_t* hashes, float* memory) {
    const int first_part = team.first_of(run.parts);
    const int end_part = divide_up(run.parts * (team.thread + 1), team.threads);
    const std::vector<Part> parts = gather_parts(attention, hashes, run, first_part, end_part);
    const int heads_a_round = most_partials / (run.tokens() * run.parts);
    const int heads_a_task = most_rows / run.tokens();
    for (int first_head = 0; first_head < attention.queries.heads; first_head += heads_a_round) {
        const int heads = std::min(heads_a_round, attention.queries.heads - first_head);
        const Partials partials(memory, attention, run, first_head);
        const int end = team.end_of(run.parts * heads);
        for (int at = team.first_of(run.parts * heads); at < end;) {
            const int part = at / heads;
            const int head = first_head + at % heads;
            const int count = std::min({heads_a_task, heads - at % heads, end - at});
            const Task task(kernel, attention, run, parts[part - first_part], head, head + count);
            task.run(partials, part);
            at += count;
        }
        team.meet();
        const int rows = heads * run.tokens();
        for (int row = team.first_of(rows); row < team.end_of(rows); ++row) {
            const int token = run.first + row % run.tokens();
            merge(attention, partials, run.parts, token, first_head + row / run.tokens());
        }
        team.meet();
    }
}

}  // namespace

size_t attention_scratch_bytes(int64_t rows, int columns, int value_size) {
    const int64_t partials = std::min<int64_t>(most_partials, rows * parts_for(columns));
    const size_t partial_bytes = Partials::floats(value_size) * sizeof(float);
    return columns * sizeof(uint32_t) + cache_line_bytes + partials * partial_bytes;
}

void attend(const Isa& isa, const Attention& attention, const Team& team) {
    auto* hashes = static_cast<uint32_t*>(team.scratch);
    float* memory = aligned<float>(hashes + attention.columns, cache_line_bytes);
    hash_columns(attention, team, hashes);
    team.meet();
    for (int first = 0; first < attention.tokens;) {
        const TokenRun run = run_from(attention, first, most_rows);
        attend_run(isa.attention, attention, run, team, hashes, memory);
        first = run.end;
    }
}

}  // namespace spectune
