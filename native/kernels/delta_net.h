// A gated delta-net layer that can take back a draft, with one state for each sequence.
//
// A draft's tokens leave the state as it is, and each writes its small update in a journal. Those
// that are accepted are replayed onto the state when it is next read.
#pragma once

#include <climits>
#include <vector>

#include "kernels/isa.h"

namespace spectune {

// One head's inputs for one token.
struct HeadInput {
    const float* query;
    const float* key;
    const float* value;
    float log_decay;
    float strength;
    float* result;
};

// One layer's, for one sequence. The true state is the stored one with the journal replayed on it.
class Journal {
  public:
    Journal(const DeltaNetKernel& kernel, int heads, int size);

    // Accepts all that it holds. Of the tokens that come next, `sure` go straight to the state, and
    // `drafted` more are held. They may come in several passes.
    void begin(int sure, int drafted);

    // Of the next so many tokens, how many go straight to the state.
    int sure_of(int tokens) const { return tokens < sure_left_ ? tokens : sure_left_; }
    int held() const { return held_; }

    // Runs one head from the stored state `from`, and stores it in `state`, which may be the same.
    // Threads may run different heads at once. When all are done, one calls `note_pass`.
    void run(int head, const float* from, float* state, const std::vector<HeadInput>& tokens);
    void note_pass(int tokens);

    // Takes back the last so many of those that it holds.
    void drop(int tokens) { held_ -= tokens; }

    // Replays everything onto all heads' state, which is then the true one.
    void settle(float* state);
    void clear();

  private:
    float* entry(int token, int head);
    void replay(int head, int tokens, const float* from, float* to);

    const DeltaNetKernel& kernel_;
    int heads_;
    int size_;
    int sure_left_ = INT_MAX;
    // The journal starts with tokens of one kind or the other, never both.
    int accepted_ = 0;
    int held_ = 0;
    std::vector<float> entries_;  // [token][head]: a key, deltas and a decay.
};

}  // namespace spectune
