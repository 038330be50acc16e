// What Python calls, through ctypes, from runtime/backends/llama/native.py.
#include <algorithm>

#include "ggml-cpu.h"
#include "ggml/ops.h"

#define SPECTUNE_EXPORT extern "C" __attribute__((visibility("default")))

const spectune::Isa* spectune::selected_isa = nullptr;
spectune::Locking spectune::locking;

// The release of llama-cpp-python whose private headers this library was compiled against.
SPECTUNE_EXPORT const char* spectune_built_for() { return SPECTUNE_BUILT_FOR; }

// The instruction sets that this CPU can run, fastest first, and then null.
SPECTUNE_EXPORT const char* spectune_isa_name(int index) {
    const spectune::Isa* isa = spectune::runnable_isas()[index];
    return isa ? isa->name : nullptr;
}

// By index, or -1 for stock. Never while a graph is being computed.
SPECTUNE_EXPORT void spectune_select(int index) {
    spectune::selected_isa = index < 0 ? nullptr : spectune::runnable_isas()[index];
}

// Whether weights that are packed from now on are locked in RAM. llama.cpp locks only its own.
SPECTUNE_EXPORT void spectune_lock_weights(bool locks) { spectune::locking = {locks, 0}; }

// Of those, how many bytes the system has refused to lock.
SPECTUNE_EXPORT size_t spectune_unlocked_bytes() { return spectune::locking.refused_bytes; }

// Puts our buffer type ahead of ggml-cpu's own. The list that llama.cpp reads is copied from this
// one when the first model loads, so a later call has no effect.
SPECTUNE_EXPORT void spectune_register() {
    auto& types = ggml_backend_cpu_get_extra_buffer_types();
    if (std::find(types.begin(), types.end(), spectune::buffer_type()) == types.end()) {
        types.insert(types.begin(), spectune::buffer_type());
    }
}
