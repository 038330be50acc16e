#include "kernels/context.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace spectune {
namespace {

constexpr uint16_t hidden = 0xfc00;  // Minus infinity.

struct Entry {
    uint32_t hash;
    int32_t column, cell;
};

uint32_t hash_of(const Cache& keys, int32_t cell) {
    constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t start = 0;
    if (keys.row_bytes >= sizeof start) std::memcpy(&start, keys.at(cell, 0), sizeof start);
    return start * golden_ratio >> 32;
}

int compare(const Cache& cache, int32_t left, int32_t right) {
    int order = 0;
    for (int head = 0; head < cache.heads && !order; ++head) {
        order = std::memcmp(cache.at(left, head), cache.at(right, head), cache.row_bytes);
    }
    return order;
}

// By hash, and then by every byte: cells that still tie add the same in either order. This runs in
// every layer, so it deals the entries into buckets, and seldom has two to compare.
std::vector<Entry> sorted(const std::vector<Entry>& entries, const Attention& attention) {
    const auto bucket = [&](const Entry& entry) { return entry.hash * entries.size() >> 32; };
    std::vector<int32_t> places(entries.size() + 1);
    for (const Entry& entry : entries) ++places[bucket(entry) + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    std::vector<Entry> dealt(entries.size());
    for (const Entry& entry : entries) dealt[places[bucket(entry)]++] = entry;

    const auto is_before = [&](const Entry& left, const Entry& right) {
        if (left.hash != right.hash) return left.hash < right.hash;
        const int order = compare(attention.keys, left.cell, right.cell);
        return (order ? order : compare(attention.values, left.cell, right.cell)) < 0;
    };
    int32_t start = 0;
    for (const int32_t end : places) {
        if (end - start > 1) std::sort(dealt.begin() + start, dealt.begin() + end, is_before);
        start = end;
    }
    return dealt;
}

const uint16_t* mask_of(const Attention& attention, int64_t token) {
    return attention.mask + token * attention.columns;
}

}  // namespace

int end_of_run(const Attention& attention, int first, int most_tokens) {
    const uint16_t* head = mask_of(attention, first);
    const int limit = std::min(attention.tokens, first + most_tokens);
    for (int token = first + 1; token < limit; ++token) {
        const uint16_t* mask = mask_of(attention, token);
        int shared = 0, apart = 0;
        for (int column = 0; column < attention.columns; ++column) {
            shared += (head[column] != hidden) & (mask[column] != hidden);
            apart += (head[column] != hidden) ^ (mask[column] != hidden);
        }
        if (apart > most_tokens + shared / 4) return token;
    }
    return limit;
}

void Context::gather(const Attention& attention, int first_token, int end_token) {
    std::vector<uint16_t> is_seen(attention.columns);
    for (int token = first_token; token < end_token; ++token) {
        const uint16_t* row = mask_of(attention, token);
        for (size_t column = 0; column < is_seen.size(); ++column) {
            is_seen[column] |= row[column] ^ hidden;
        }
    }
    std::vector<Entry> entries;
    entries.reserve(attention.columns);
    for (int32_t column = 0; column < attention.columns; ++column) {
        const int32_t cell = attention.cells ? attention.cells[column] : column;
        if (is_seen[column] && cell >= 0) entries.push_back({0, column, cell});
    }
    for (Entry& entry : entries) entry.hash = hash_of(attention.keys, entry.cell);
    entries = sorted(entries, attention);

    cells.clear();
    for (const Entry& entry : entries) cells.push_back(entry.cell);
    padded_cells = (entries.size() + chunk_cells - 1) / chunk_cells * chunk_cells;
    mask.assign(static_cast<size_t>(end_token - first_token) * padded_cells, hidden);
    for (int64_t token = first_token; token < end_token; ++token) {
        const uint16_t* row = mask_of(attention, token);
        std::transform(entries.begin(), entries.end(),
                       mask.begin() + (token - first_token) * padded_cells,
                       [row](const Entry& entry) { return row[entry.column]; });
    }
}

}  // namespace spectune
