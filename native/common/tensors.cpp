// A model's tensors, which llama.cpp lists only in C++. runtime/backends/llama/model/placed.py
// calls this.
#include <llama-model.h>

#include "common/shim.h"

SPECTUNE_EXPORT void spectune_list_tensors(const llama_model* model,
                                           void (*report)(const ggml_tensor* tensor)) {
    for (const auto& [name, tensor] : llama_internal_get_tensor_map(model)) report(tensor);
}
