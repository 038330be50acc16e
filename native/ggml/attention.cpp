// FLASH_ATTN_EXT.
#include "kernels/attention.h"

#include <cstring>

#include "ggml/ops.h"

namespace spectune {
namespace {

enum Source { queries, keys, values, mask, sinks, cells };
enum Parameter { scale, max_bias, softcap };

void copy_floats(const void* row, float* floats, int64_t size) {
    std::memcpy(floats, row, size * sizeof(float));
}

// The last dimension is of slices, which are separate requests. Tensors with fewer share theirs.
uint8_t* slice_of(const ggml_tensor* tensor, int64_t slice, int64_t slices) {
    return row_at(tensor, 0, 0, slice / (slices / tensor->ne[3]));
}

Rows<const uint8_t> rows_of(const ggml_tensor* tensor, int64_t slice, int64_t slices) {
    return {slice_of(tensor, slice, slices), static_cast<int>(tensor->ne[0]),
            static_cast<int>(tensor->ne[2]), tensor->nb[1], tensor->nb[2]};
}

Cache cache_of(const ggml_tensor* tensor, int64_t slice, int64_t slices) {
    const auto to_floats = tensor->type == GGML_TYPE_F16 ? selected_isa->attention.widen
                           : tensor->type == GGML_TYPE_F32
                               ? copy_floats
                               : ggml_get_type_traits(tensor->type)->to_float;
    return {rows_of(tensor, slice, slices), ggml_row_size(tensor->type, tensor->ne[0]), to_floats};
}

class Traits : public ggml::cpu::tensor_traits {
    bool work_size(int, const ggml_tensor* op, size_t& size) override {
        size = attention_scratch_bytes(op->ne[1] * op->ne[2], op->src[mask]->ne[0], op->ne[0]);
        return true;
    }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        ggml_tensor* const* src = op->src;
        const int64_t slices = src[queries]->ne[3];
        for (int64_t slice = 0; slice < slices; ++slice) {
            Attention attention;
            attention.tokens = src[queries]->ne[1];
            attention.queries = rows_of(src[queries], slice, slices);
            attention.keys = cache_of(src[keys], slice, slices);
            attention.values = cache_of(src[values], slice, slices);
            attention.results = {row_at(op, 0, 0, slice), attention.values.size,
                                 attention.queries.heads, op->nb[2], op->nb[1]};
            attention.mask = row_at<uint16_t>(src[mask], 0, 0, slice % src[mask]->ne[3]);
            attention.columns = src[mask]->ne[0];
            attention.cells = src[cells] ? row_at<int32_t>(src[cells], slice) : nullptr;
            attention.scale = ggml_get_op_params_f32(op, scale);
            attention.softcap = ggml_get_op_params_f32(op, softcap);
            attention.sinks = src[sinks] ? row_at<float>(src[sinks], 0) : nullptr;
            attend(*selected_isa, attention, team_of(params));
        }
        return true;
    }
};

}  // namespace

ggml::cpu::tensor_traits* attention_op(const ggml_tensor* op) {
    static Traits traits;
    const auto is_readable = [](const ggml_tensor* cache) {
        return cache->nb[0] == ggml_type_size(cache->type) &&
               (cache->type == GGML_TYPE_F32 || ggml_get_type_traits(cache->type)->to_float);
    };
    ggml_tensor* const* src = op->src;
    // ALiBi, and a mask for each head, are left to stock.
    const bool has_one_mask = src[mask] && src[mask]->ne[2] == 1 &&
                              (src[cells] || src[mask]->ne[0] == src[keys]->ne[1]) &&
                              ggml_get_op_params_f32(op, max_bias) == 0;
    const bool suits = has_one_mask && has_float_rows(src[queries]) && is_readable(src[keys]) &&
                       is_readable(src[values]);
    return suits ? &traits : nullptr;
}

}  // namespace spectune
