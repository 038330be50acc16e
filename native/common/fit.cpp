// llama.cpp's own fitting of models to the machine. runtime/backends/llama/model/fitting.py calls
// these.
#include <common.h>
#include <fit.h>
#include <log.h>

#include "common/shim.h"

// A context, and the model that it is made from.
struct spectune_layout {
    const char* path;
    llama_model_params* model;
    llama_context_params* context;
};

using spectune_memory_row = void (*)(const char* name, bool is_device, size_t weights, size_t rest,
                                     int64_t free, int64_t total);

// Changes the target's parameters in place, and gives a common_params_fit_status.
SPECTUNE_EXPORT int spectune_fit(const spectune_layout* target, const spectune_layout* drafter,
                                 bool shares_weights, float* split,
                                 llama_model_tensor_buft_override* overrides, size_t* margins,
                                 uint32_t least_context) {
    return spectune::guarded(COMMON_PARAMS_FIT_STATUS_ERROR, [&] {
        common_log_set_verbosity_thold(-1);  // It would write to stderr, past our log.
        common_fit_extra_model extra{};
        if (drafter) extra = {{drafter->path}, drafter->model, drafter->context, shares_weights};
        return common_fit_params({target->path}, target->model, target->context, split, overrides,
                                 margins, least_context, drafter ? &extra : nullptr,
                                 GGML_LOG_LEVEL_ERROR);
    });
}

SPECTUNE_EXPORT bool spectune_memory(const llama_context* context, spectune_memory_row report) {
    return spectune::guarded(false, [&] {
        for (const auto& row : common_memory_breakdown_rows(context)) {
            report(row.name.c_str(), row.kind == common_memory_breakdown_row::DEVICE, row.model,
                   row.context + row.compute, row.free, row.total);
        }
        return true;
    });
}

SPECTUNE_EXPORT int spectune_performance_cores() {
    return spectune::guarded(0, common_cpu_get_num_math);
}
