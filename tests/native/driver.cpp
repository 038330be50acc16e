// Runs the kernels without ggml, for instruction sets that need an emulator.
//
// It reads requests from stdin, as tests/support/kernels.py writes them, and
// answers each with its floats.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "kernels/attention.h"
#include "kernels/product.h"

namespace spectune {
extern const Isa DRIVEN_ISA;
}
using namespace spectune;

namespace {

template <class Value>
std::vector<Value> read(size_t count) {
    std::vector<Value> values(count);
    if (count && std::fread(values.data(), sizeof(Value), count, stdin) != count) std::exit(0);
    return values;
}

template <class Value>
uint8_t* bytes_of(std::vector<Value>& values) {
    return reinterpret_cast<uint8_t*>(values.data());
}

std::vector<float> multiply(int threads) {
    const auto sizes = read<int32_t>(4);
    const Matrix matrix = {Type(sizes[0]), sizes[1], sizes[2]};
    const int count = sizes[3];
    std::vector<uint8_t> packed(matrix.bytes()),
        scratch(Product::scratch_bytes(matrix, count, threads));
    for (int row = 0; row < matrix.rows; ++row) {
        matrix.pack_row(row, read<uint8_t>(matrix.row_bytes()).data(), packed.data());
    }
    const auto activations = read<float>(count * matrix.columns);
    std::vector<float> results(count * matrix.rows);
    std::vector<Token> tokens;
    for (int t = 0; t < count; ++t) {
        tokens.push_back({&activations[t * matrix.columns], &results[t * matrix.rows]});
    }
    Product product(DRIVEN_ISA, matrix, scratch.data(), threads);
    product.add(packed.data(), tokens);
    for (int thread = 0; thread < threads; ++thread) product.prepare(thread);
    product.run(0);  // It takes over the others' shares.
    return results;
}

std::vector<float> attend(int threads) {
    const auto sizes = read<int32_t>(7);
    const int heads = sizes[0], tokens = sizes[1], cache_heads = sizes[2], cells = sizes[3];
    const int key_size = sizes[4], value_size = sizes[5];
    const auto parameters = read<float>(2), sinks = read<float>(sizes[6]);
    auto queries = read<float>(heads * tokens * key_size);
    auto keys = read<uint16_t>(cache_heads * cells * key_size);
    auto values = read<uint16_t>(cache_heads * cells * value_size);
    const auto mask = read<uint16_t>(tokens * cells);
    std::vector<float> results(tokens * heads * value_size);
    const auto cache = [&](std::vector<uint16_t>& halves, int size) -> Cache {
        const size_t row = size * sizeof(uint16_t);
        return {{bytes_of(halves), size, cache_heads, row, cells * row},
                row,
                DRIVEN_ISA.attention.widen};
    };
    const size_t query_bytes = key_size * sizeof(float), result_bytes = value_size * sizeof(float);
    const Attention attention = {
        tokens,
        {bytes_of(queries), key_size, heads, query_bytes, tokens * query_bytes},
        cache(keys, key_size),
        cache(values, value_size),
        {bytes_of(results), value_size, heads, heads * result_bytes, result_bytes},
        mask.data(),
        cells,
        nullptr,
        parameters[0],
        parameters[1],
        sinks.empty() ? nullptr : sinks.data(),
    };
    for (int thread = 0; thread < threads; ++thread) attend(DRIVEN_ISA, attention, thread, threads);
    return results;
}

}  // namespace

int main() {
    while (true) {
        const auto request = read<int32_t>(2);
        const auto results = request[0] ? attend(request[1]) : multiply(request[1]);
        std::fwrite(results.data(), sizeof(float), results.size(), stdout);
        std::fflush(stdout);
    }
}
