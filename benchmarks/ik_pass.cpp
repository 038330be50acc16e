// Times passes of ik_llama.cpp for benchmarks/passes.py, which compiles this against its headers.
//
// usage: ik_pass MODEL CONTEXT THREADS FLASH_ATTENTION
// For each line "DEPTH WIDTH ROWS" it prints the seconds of that pass.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "llama.h"

int main(int, char** arguments) {
    llama_backend_init();
    llama_model_params model_params = llama_model_default_params();
    model_params.repack_tensors = true;
    model_params.use_mmap = false;
    llama_context_params params = llama_context_default_params();
    params.n_ctx = std::atoi(arguments[2]);
    params.n_threads = params.n_threads_batch = std::atoi(arguments[3]);
    params.flash_attn = model_params.flash_attn = std::atoi(arguments[4]);
    llama_model* model = llama_model_load_from_file(arguments[1], model_params);
    llama_context* context = model ? llama_init_from_model(model, params) : nullptr;
    if (!context) return 1;

    llama_batch batch = llama_batch_init(params.n_ubatch, 0, 1);
    const auto decode = [&](int start, int width, int rows) {
        batch.n_tokens = width;
        for (int i = 0; i < width; ++i) {
            batch.token[i] = 32 + 37 * i % 211;
            batch.pos[i] = start + i;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = 0;
            batch.logits[i] = i >= width - rows;
        }
        if (llama_decode(context, batch)) std::exit(1);
        llama_synchronize(context);
    };
    int cached = 0, depth, width, rows;
    while (std::scanf("%d %d %d", &depth, &width, &rows) == 3) {
        for (; cached < depth; cached += batch.n_tokens) {
            decode(cached, std::min<int>(params.n_ubatch, depth - cached), 1);
        }
        llama_kv_cache_seq_rm(context, 0, cached = depth, -1);
        const auto started = std::chrono::steady_clock::now();
        decode(depth, width, rows);
        const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started;
        llama_kv_cache_seq_rm(context, 0, depth, -1);
        std::printf("%f\n", seconds.count());
        std::fflush(stdout);
    }
}
