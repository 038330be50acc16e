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

Team alone(std::vector<uint8_t>& scratch) {
    return {0, 1, scratch.data(), [](void*) {}, nullptr};
}

std::vector<float> multiply() {
    const auto sizes = read<int32_t>(3);
    const Matrix matrix = {type_named(read<char>(16).data()), sizes[0], sizes[1]};
    const int count = sizes[2];
    std::vector<uint8_t> packed(matrix.bytes());
    const auto plain = read<uint8_t>(matrix.rows * matrix.row_bytes());
    matrix.pack(0, matrix.rows, plain.data(), packed.data());
    const auto activations = read<float>(count * matrix.columns);
    std::vector<float> results(count * matrix.rows);
    std::vector<Token> tokens;
    for (int t = 0; t < count; ++t) {
        tokens.push_back({&activations[t * matrix.columns], &results[t * matrix.rows]});
    }
    std::vector<uint8_t> scratch(Product::scratch_bytes(matrix, count, 1));
    Product product(DRIVEN_ISA, matrix, packed.data(), alone(scratch));
    product.add(0, tokens);
    product.run();
    return results;
}

std::vector<float> attend() {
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
    std::vector<uint8_t> scratch(attention_scratch_bytes(tokens * heads, cells, value_size));
    attend(DRIVEN_ISA, attention, alone(scratch));
    return results;
}

}  // namespace

int main() {
    while (true) {
        const bool is_attention = read<int32_t>(1)[0];
        const auto results = is_attention ? attend() : multiply();
        std::fwrite(results.data(), sizeof(float), results.size(), stdout);
        std::fflush(stdout);
    }
}
