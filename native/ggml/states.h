// A context's gated delta-net states, and the journals that let it take a draft back.
#pragma once

#include <deque>
#include <vector>

#include "ggml.h"
#include "kernels/delta_net.h"

struct llama_context;
class llama_memory_recurrent;

namespace spectune {

// What one layer remembers of one sequence's draft.
struct LayerDraft {
    Journal journal;
    // [column][channel]: the convolution's window before the held tokens, and then their inputs.
    std::vector<float> columns;
};

// Both of its tensors have it as their `extra`, which is how an operation finds it.
struct StateLayer {
    llama_memory_recurrent& memory;
    ggml_tensor* windows;  // A row for each sequence: [channel][column].
    ggml_tensor* states;   // A row for each sequence: [head][row][column].
    int window_columns;
    std::vector<LayerDraft> drafts;  // By sequence.

    int64_t channels() const { return windows->ne[0] / window_columns; }

    // While a pass runs: for the sequence at this place in it.
    LayerDraft& draft_at(int place);
    float* state_at(int place) const;
    // Whether llama.cpp leaves every state in its row for this pass.
    bool is_in_place() const;
};

class States {
  public:
    // The context is of a hybrid model on the CPU, with no snapshots, and outlives this.
    States(llama_context* context, const Isa& isa, int head_size, int window_columns);
    ~States();

    // As a journal's methods, for all layers.
    void begin(int sequence, int sure, int drafted);
    void settle(int sequence);
    void clear(int sequence);
    // Returns false, and changes nothing, if fewer are held. Attention's cache is left as it is.
    bool drop(int sequence, int tokens);

  private:
    float* row_of(const ggml_tensor* tensor, int sequence) const;

    llama_memory_recurrent& memory_;
    std::deque<StateLayer> layers_;
};

}  // namespace spectune
