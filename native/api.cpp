// What Python calls, through ctypes, from runtime/backends/llama/native.py.
#include <algorithm>
#include <exception>

#include "ggml-cpu.h"
#include "ggml/ops.h"
#include "ggml/states.h"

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

// These are for runtime/backends/llama/cache/replay.py. See ggml/states.h. The first two return
// null and false if they run out of memory.
SPECTUNE_EXPORT spectune::States* spectune_states_new(llama_context* context, int head_size,
                                                      int window_columns) {
    try {
        return new spectune::States(context, *spectune::selected_isa, head_size, window_columns);
    } catch (const std::exception&) {
        return nullptr;
    }
}

SPECTUNE_EXPORT bool spectune_states_begin(spectune::States* states, int sequence, int sure,
                                           int drafted) {
    try {
        states->begin(sequence, sure, drafted);
        return true;
    } catch (const std::exception&) {
        return false;
    }
}

SPECTUNE_EXPORT bool spectune_states_drop(spectune::States* states, int sequence, int tokens) {
    return states->drop(sequence, tokens);
}

SPECTUNE_EXPORT void spectune_states_settle(spectune::States* states, int sequence) {
    states->settle(sequence);
}

SPECTUNE_EXPORT void spectune_states_clear(spectune::States* states, int sequence) {
    states->clear(sequence);
}

SPECTUNE_EXPORT void spectune_states_free(spectune::States* states) { delete states; }
