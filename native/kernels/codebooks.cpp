#include "kernels/codebooks.h"

#include <cstddef>
#include <iterator>
#include <set>

#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace spectune {
namespace {

template <class Entry, size_t size>
void rank_weights(const Entry (&grid)[size], uint32_t (&book)[size]) {
    const auto* weights = reinterpret_cast<const int8_t*>(grid);
    const std::set<int8_t> values(weights, weights + sizeof grid);
    for (uint32_t& entry : book) {
        entry = 0;
        for (size_t at = 0; at < sizeof(Entry); ++at) {
            const uint32_t rank = std::distance(values.begin(), values.find(*weights++));
            entry |= rank << (at % 4 * 8 + at / 4 * 4);
        }
    }
}

}  // namespace

Codebooks::Codebooks() {
    rank_weights(iq3s_grid, iq3_s);
    rank_weights(iq3xxs_grid, iq3_xxs);
    rank_weights(iq2s_grid, iq2_s);
    rank_weights(iq2xs_grid, iq2_xs);
    rank_weights(iq2xxs_grid, iq2_xxs);
    rank_weights(iq1s_grid, iq1);
}

const Codebooks codebooks;

}  // namespace spectune
