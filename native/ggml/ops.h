// ggml's operations, carried out by our kernels.
#pragma once

#include "ggml-cpu/traits.h"
#include "kernels/isa.h"
#include "kernels/team.h"

namespace spectune {

// The instruction set in use. While it is null, new models and attention are left to stock.
extern const Isa* selected_isa;

// Null if the kernels do not know it.
const Type* type_of(const ggml_tensor* tensor);

// Whether it, or what it is a view of, is in panels that stock cannot read.
bool is_packed(const ggml_tensor* tensor);

// Whether it is the embedding or the output layer. Graphs take views of other tables' rows.
bool is_vocabulary(const ggml_tensor* tensor);

// Each returns the traits that compute `op`, or null if it is not of that kind.
ggml::cpu::tensor_traits* weight_op(const ggml_tensor* op);
ggml::cpu::tensor_traits* delta_net_op(const ggml_tensor* op);
ggml::cpu::tensor_traits* attention_op(const ggml_tensor* op);

struct Locking {
    bool is_on = false;
    size_t refused_bytes = 0;
};
extern Locking locking;

// ggml-cpu offers weights to its extra buffer types, and asks them about every operation.
ggml_backend_buffer_type_t buffer_type();

template <class Value = uint8_t>
Value* row_at(const ggml_tensor* tensor, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    const size_t offset = i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3];
    return reinterpret_cast<Value*>(static_cast<uint8_t*>(tensor->data) + offset);
}

inline Team team_of(const ggml_compute_params* params) {
    const auto barrier = [](void* pool) { ggml_barrier(static_cast<ggml_threadpool*>(pool)); };
    return {params->ith, params->nth, params->wdata, barrier, params->threadpool};
}

inline bool has_float_rows(const ggml_tensor* tensor) {
    return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float);
}

}  // namespace spectune
