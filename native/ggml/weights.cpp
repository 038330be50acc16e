// The operations that read weights: MUL_MAT, MUL_MAT_ID and GET_ROWS.
#include <algorithm>
#include <string_view>

#include "ggml/ops.h"
#include "kernels/product.h"

namespace spectune {
namespace {

// Calls `body(i1, i2, i3)` for each row of a tensor.
template <class Body>
void for_each_row(const ggml_tensor* tensor, Body body) {
    for (int64_t i3 = 0; i3 < tensor->ne[3]; ++i3) {
        for (int64_t i2 = 0; i2 < tensor->ne[2]; ++i2) {
            for (int64_t i1 = 0; i1 < tensor->ne[1]; ++i1) body(i1, i2, i3);
        }
    }
}

const ggml_tensor* whole_of(const ggml_tensor* tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

// One matrix of the weights, which may be a stack of them or a view of some rows.
Matrix slice_of(const ggml_tensor* weights) {
    return {type_of(weights), weights->ne[1], weights->ne[0]};
}

// Whether each of its matrices is a run of the whole tensor's rows.
bool has_whole_rows(const ggml_tensor* weights) {
    const size_t row_bytes = slice_of(weights).row_bytes();
    return weights->ne[0] == whole_of(weights)->ne[0] &&
           weights->nb[0] == ggml_type_size(weights->type) && weights->nb[1] == row_bytes &&
           weights->nb[2] % row_bytes == 0 && weights->nb[3] % row_bytes == 0 &&
           weights->view_offs % row_bytes == 0;
}

class WeightProduct : public ggml::cpu::tensor_traits {
    struct Routed {
        int64_t matrix;  // Its place in the stack, or -1 for a token that has no expert.
        Token token;
    };

    bool work_size(int threads, const ggml_tensor* op, size_t& size) override {
        size = Product::scratch_bytes(slice_of(op->src[0]), ggml_nrows(op), threads);
        return true;
    }

    static Routed route(const ggml_tensor* op, int64_t i1, int64_t i2, int64_t i3) {
        const ggml_tensor* weights = op->src[0];
        const ggml_tensor* input = op->src[1];
        const Token token = {row_at<float>(input, i1 % input->ne[1], i2, i3),
                             row_at<float>(op, i1, i2, i3)};
        if (op->op == GGML_OP_MUL_MAT_ID) {
            const int32_t expert = row_at<int32_t>(op->src[2], i2)[i1];
            GGML_ASSERT(expert < weights->ne[2]);
            return {std::max(expert, -1), token};
        }
        const int64_t in_stack = i2 / (op->ne[2] / weights->ne[2]);
        const int64_t stack = i3 / (op->ne[3] / weights->ne[3]);
        return {stack * weights->ne[2] + in_stack, token};
    }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        const ggml_tensor* weights = op->src[0];
        const Matrix matrix = slice_of(weights);
        thread_local std::vector<std::vector<Token>> by_matrix;
        const size_t matrices = weights->ne[2] * weights->ne[3];
        if (by_matrix.size() < matrices) by_matrix.resize(matrices);
        for_each_row(op, [&](int64_t i1, int64_t i2, int64_t i3) {
            const Routed routed = route(op, i1, i2, i3);
            if (routed.matrix >= 0) {
                by_matrix[routed.matrix].push_back(routed.token);
            } else if (params->ith == 0) {
                std::fill_n(routed.token.results, matrix.rows, 0.f);
            }
        });

        const Isa& isa = selected_isa ? *selected_isa : **runnable_isas();
        const uint8_t* start = row_at(whole_of(weights), 0);
        Product product(isa, matrix, start, team_of(params));
        for (size_t at = 0; at < matrices; ++at) {
            if (by_matrix[at].empty()) continue;
            const uint8_t* first = row_at(weights, 0, at % weights->ne[2], at / weights->ne[2]);
            product.add((first - start) / matrix.row_bytes(), by_matrix[at]);
            by_matrix[at].clear();
        }
        product.run();
        return true;
    }
};

// With this, an embedding that is also the output layer is held once.
class PackedRows : public ggml::cpu::tensor_traits {
    bool work_size(int, const ggml_tensor*, size_t&) override { return false; }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        const ggml_tensor* table = op->src[0];
        const ggml_tensor* ids = op->src[1];
        const Matrix matrix = slice_of(table);
        std::vector<uint8_t> plain(matrix.row_bytes());
        for (int64_t at = params->ith; at < ids->ne[0]; at += params->nth) {
            const int32_t row = *reinterpret_cast<int32_t*>(row_at(ids, 0) + at * ids->nb[0]);
            GGML_ASSERT(row >= 0 && row < matrix.rows);
            matrix.unpack(row, 1, row_at(table, 0), plain.data());
            ggml_get_type_traits(table->type)
                ->to_float(plain.data(), row_at<float>(op, at), matrix.columns);
        }
        return true;
    }
};

bool is_product(const ggml_tensor* op) {
    if (op->op == GGML_OP_MUL_MAT_ID) return op->src[2]->nb[0] == sizeof(int32_t);
    // Stock has a faster way with a Hadamard matrix, which is the same at any width.
    return op->op == GGML_OP_MUL_MAT &&
           (is_packed(op->src[0]) || ggml_get_op_params_i32(op, 1) == GGML_HINT_NONE);
}

}  // namespace

bool is_packed(const ggml_tensor* tensor) {
    const ggml_tensor* whole = whole_of(tensor);
    if (!whole->buffer || whole->buffer->buft != buffer_type()) return false;
    return type_of(whole) && !type_of(whole)->is_float();
}

ggml::cpu::tensor_traits* weight_op(const ggml_tensor* op) {
    static WeightProduct product;
    static PackedRows rows;
    const ggml_tensor* weights = op->src[0];
    if (op->op == GGML_OP_GET_ROWS) {
        const bool suits = is_packed(weights) && is_vocabulary(weights) && has_float_rows(op);
        return suits ? &rows : nullptr;
    }
    if (!is_product(op) || !type_of(weights)) return nullptr;
    // Floats are read as ggml stores them, so they may be in any buffer of weights.
    const ggml_backend_buffer* buffer = whole_of(weights)->buffer;
    const bool is_readable = selected_isa && type_of(weights)->is_float() && buffer &&
                             buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    const bool suits = (is_packed(weights) || is_readable) && has_whole_rows(weights) &&
                       has_float_rows(op->src[1]);
    return suits ? &product : nullptr;
}

bool is_vocabulary(const ggml_tensor* tensor) {
    const std::string_view name = tensor->name;
    return (name == "token_embd.weight" || name == "output.weight") && ggml_is_matrix(tensor);
}

}  // namespace spectune
