// The operations that read weights: MUL_MAT, MUL_MAT_ID and GET_ROWS.
#include <algorithm>
#include <string_view>

#include "ggml-cpu.h"
#include "ggml/ops.h"
#include "kernels/product.h"

namespace spectune {
namespace {

// Calls `body(i1, i2, i3)` for each row of a tensor.
template <class Body>
void for_each_row(const ggml_tensor* tensor, Body body) {
    const int64_t* ne = tensor->ne;
    for (int64_t row = 0, rows = ggml_nrows(tensor); row < rows; ++row) {
        body(row % ne[1], row / ne[1] % ne[2], row / ne[1] / ne[2]);
    }
}

class PackedProduct : public ggml::cpu::tensor_traits {
    bool work_size(int threads, const ggml_tensor* op, size_t& size) override {
        size = Product::scratch_bytes(*matrix_of(op->src[0]), ggml_nrows(op), threads);
        return true;
    }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        const ggml_tensor *weights = op->src[0], *input = op->src[1];
        const ggml_tensor* experts = op->op == GGML_OP_MUL_MAT_ID ? op->src[2] : nullptr;
        const Matrix matrix = *matrix_of(weights);
        std::vector<std::vector<Token>> routed(weights->ne[2]);
        for_each_row(op, [&](int64_t i1, int64_t i2, int64_t i3) {
            const Token token = {row_at<float>(input, i1 % input->ne[1], i2, i3),
                                 row_at<float>(op, i1, i2, i3)};
            const int32_t expert = experts ? row_at<int32_t>(experts, i2)[i1] : 0;
            GGML_ASSERT(expert < weights->ne[2]);
            if (expert >= 0) {
                routed[expert].push_back(token);
            } else if (params->ith == 0) {
                std::fill_n(token.results, matrix.rows, 0.f);
            }
        });
        Product product(selected_isa ? *selected_isa : **runnable_isas(), matrix, params->wdata,
                        params->nth);
        for (size_t expert = 0; expert < routed.size(); ++expert) {
            product.add(row_at(weights, 0) + expert * matrix.bytes(), routed[expert]);
        }
        product.prepare(params->ith);
        ggml_barrier(params->threadpool);
        product.run(params->ith);
        return true;
    }
};

// With this, an embedding that is also the output layer is held once.
class PackedRows : public ggml::cpu::tensor_traits {
    bool work_size(int, const ggml_tensor*, size_t&) override { return false; }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        const ggml_tensor *table = op->src[0], *ids = op->src[1];
        const Matrix matrix = *matrix_of(table);
        std::vector<uint8_t> plain(matrix.row_bytes());
        for (int64_t at = params->ith; at < ids->ne[0]; at += params->nth) {
            const int32_t row = *reinterpret_cast<int32_t*>(row_at(ids, 0) + at * ids->nb[0]);
            GGML_ASSERT(row >= 0 && row < matrix.rows);
            matrix.unpack_row(row, row_at(table, 0), plain.data());
            ggml_get_type_traits(table->type)
                ->to_float(plain.data(), row_at<float>(op, at), matrix.columns);
        }
        return true;
    }
};

// Quantised files keep a few small matrices in floats, such as the experts' router. Stock sums them
// in one order for one token and in another for several. This is its way for one, at any width.
class FloatProduct : public ggml::cpu::tensor_traits {
    bool work_size(int, const ggml_tensor*, size_t&) override { return false; }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        const ggml_tensor *weights = op->src[0], *input = op->src[1];
        const ggml_vec_dot_t dot = ggml_get_type_traits_cpu(GGML_TYPE_F32)->vec_dot;
        const int64_t rows = weights->ne[1];
        const int64_t first = rows * params->ith / params->nth;
        const int64_t end = rows * (params->ith + 1) / params->nth;
        for_each_row(op, [&](int64_t i1, int64_t i2, int64_t i3) {
            for (int64_t row = first; row < end; ++row) {
                dot(weights->ne[0], row_at<float>(op, i1, i2, i3) + row, 0, row_at(weights, row), 0,
                    row_at(input, i1, i2, i3), 0, 1);
            }
        });
        return true;
    }
};

}  // namespace

ggml::cpu::tensor_traits* packed_weight_op(const ggml_tensor* op) {
    static PackedProduct product;
    static PackedRows rows;
    const ggml_tensor *weights = op->src[0], *input = op->src[1];
    if (!weights || !weights->buffer || weights->buffer->buft != buffer_type()) return nullptr;
    if (weights->view_src || !matrix_of(weights)) return nullptr;
    switch (op->op) {
        case GGML_OP_MUL_MAT:
            return ggml_is_matrix(weights) && has_float_rows(input) ? &product : nullptr;
        case GGML_OP_MUL_MAT_ID:
            return has_float_rows(input) && op->src[2]->nb[0] == sizeof(int32_t) ? &product
                                                                                 : nullptr;
        case GGML_OP_GET_ROWS: {
            // Graphs take views of other tables, and a view cannot see into a panel.
            const std::string_view name = weights->name;
            const bool is_vocabulary = name == "token_embd.weight" || name == "output.weight";
            return is_vocabulary && ggml_is_matrix(weights) && has_float_rows(op) ? &rows : nullptr;
        }
        default:
            return nullptr;
    }
}

ggml::cpu::tensor_traits* float_weight_op(const ggml_tensor* op) {
    static FloatProduct product;
    constexpr int64_t most_rows = 1024;  // Larger ones are faster in stock's tiles.
    if (op->op != GGML_OP_MUL_MAT) return nullptr;
    const ggml_tensor* weights = op->src[0];
    const bool is_weight =
        weights->buffer && weights->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    const bool suits = is_weight && ggml_is_matrix(weights) && weights->ne[1] <= most_rows &&
                       has_float_rows(weights) && has_float_rows(op->src[1]) &&
                       ggml_get_op_params_i32(op, 1) == GGML_HINT_NONE;
    return suits ? &product : nullptr;
}

}  // namespace spectune
