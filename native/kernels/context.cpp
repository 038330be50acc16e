#include "kernels/context.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace spectune {
namespace {

constexpr uint16_t hidden = 0xfc00;  // Minus infinity.
constexpr int least_part_cells = 512;
constexpr int most_parts = 64;

struct Entry {
    uint32_t hash;  // Without the top bits, which chose its part.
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

int cells_seen(const Attention& attention, int token) {
    const uint16_t* mask = mask_of(attention, token);
    int count = 0;
    for (int column = 0; column < attention.columns; ++column) count += mask[column] != hidden;
    return count;
}

// For each column of a range, zero if none of the tokens sees it.
std::vector<uint16_t> seen_by_any(const Attention& attention, int first_token, int end_token,
                                  int first_column, int end_column) {
    std::vector<uint16_t> is_seen(end_column - first_column);
    for (int token = first_token; token < end_token; ++token) {
        const uint16_t* mask = mask_of(attention, token) + first_column;
        for (size_t at = 0; at < is_seen.size(); ++at) is_seen[at] |= mask[at] ^ hidden;
    }
    return is_seen;
}

int32_t cell_at(const Attention& attention, int column) {
    return attention.cells ? attention.cells[column] : column;
}

Part part_of(const Attention& attention, const TokenRun& run, const std::vector<Entry>& entries) {
    Part part;
    part.cells.reserve(entries.size());
    for (const Entry& entry : entries) part.cells.push_back(entry.cell);
    part.padded_cells = round_up(entries.size(), chunk_cells);
    part.mask.assign(static_cast<size_t>(run.tokens()) * part.padded_cells, hidden);
    for (int64_t token = run.first; token < run.end; ++token) {
        const uint16_t* mask = mask_of(attention, token);
        std::transform(entries.begin(), entries.end(),
                       part.mask.begin() + (token - run.first) * part.padded_cells,
                       [mask](const Entry& entry) { return mask[entry.column]; });
    }
    return part;
}

}  // namespace

int parts_for(int cells) {
    int parts = 1;
    while (parts < most_parts && cells >= 2 * parts * least_part_cells) parts *= 2;
    return parts;
}

TokenRun run_from(const Attention& attention, int first, int most_tokens) {
    const int first_cells = cells_seen(attention, first);
    const int parts = parts_for(first_cells);
    const uint16_t* head = mask_of(attention, first);
    const int limit = std::min(attention.tokens, first + most_tokens);
    for (int token = first + 1; token < limit; ++token) {
        const uint16_t* mask = mask_of(attention, token);
        int shared = 0;
        for (int column = 0; column < attention.columns; ++column) {
            shared += (head[column] != hidden) & (mask[column] != hidden);
        }
        const int cells = cells_seen(attention, token);
        const int apart = first_cells + cells - 2 * shared;
        const bool is_far = apart > most_tokens + shared / 4;
        if (is_far || parts_for(cells) != parts) return {first, token, parts};
    }
    return {first, limit, parts};
}

void hash_columns(const Attention& attention, const Team& team, uint32_t* hashes) {
    const int first = team.first_of(attention.columns);
    const int end = team.end_of(attention.columns);
    const std::vector<uint16_t> is_seen = seen_by_any(attention, 0, attention.tokens, first, end);
    for (int column = first; column < end; ++column) {
        const int32_t cell = cell_at(attention, column);
        hashes[column] = is_seen[column - first] && cell >= 0 ? hash_of(attention.keys, cell) : 0;
    }
}

std::vector<Part> gather_parts(const Attention& attention, const uint32_t* hashes,
                               const TokenRun& run, int first_part, int end_part) {
    const std::vector<uint16_t> is_seen =
        seen_by_any(attention, run.first, run.end, 0, attention.columns);
    const auto part_at = [&](int column) { return uint64_t{hashes[column]} * run.parts >> 32; };
    const unsigned wanted_parts = end_part - first_part;
    // Whether a column is wanted can't be foreseen, so they are listed without a branch.
    std::vector<int32_t> wanted(attention.columns);
    size_t count = 0;
    for (int32_t column = 0; column < attention.columns; ++column) {
        wanted[count] = column;
        const bool is_in_range = part_at(column) - first_part < wanted_parts;
        count += (is_seen[column] != 0) & is_in_range;
    }
    wanted.resize(count);

    std::vector<std::vector<Entry>> entries(wanted_parts);
    for (auto& of_part : entries) of_part.reserve(count / wanted_parts + least_part_cells / 4);
    for (const int32_t column : wanted) {
        const Entry entry = {hashes[column] * run.parts, column, cell_at(attention, column)};
        if (entry.cell >= 0) entries[part_at(column) - first_part].push_back(entry);
    }
    std::vector<Part> parts;
    for (const auto& of_part : entries) {
        parts.push_back(part_of(attention, run, sorted(of_part, attention)));
    }
    return parts;
}

}  // namespace spectune
