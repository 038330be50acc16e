// ggml's operations, carried out by our kernels.
#pragma once

#include <optional>

#include "ggml-cpu/traits.h"
#include "kernels/isa.h"

namespace spectune {

// The instruction set in use. While it is null, new models and attention are left to stock.
extern const Isa* selected_isa;

// One matrix of a tensor, if it is of a type that can be packed.
std::optional<Matrix> matrix_of(const ggml_tensor* tensor);

// Each returns the traits that compute `op`, or null if it is not of that kind.
ggml::cpu::tensor_traits* packed_weight_op(const ggml_tensor* op);
ggml::cpu::tensor_traits* float_weight_op(const ggml_tensor* op);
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

inline bool has_float_rows(const ggml_tensor* tensor) {
    return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float);
}

}  // namespace spectune
