#include "kernels/delta_net.h"

#include <algorithm>
#include <cmath>

namespace spectune {
namespace {

// A key, deltas and a decay, padded so that the next entry starts on a whole vector.
size_t entry_floats(int size) { return 2 * size + state_multiple; }

}  // namespace

Journal::Journal(const DeltaNetKernel& kernel, int heads, int size)
    : kernel_(kernel), heads_(heads), size_(size) {}

void Journal::begin(int sure, int drafted) {
    accepted_ += held_;
    held_ = 0;
    sure_left_ = INT_MAX;
    const size_t floats = static_cast<size_t>(drafted) * heads_ * entry_floats(size_);
    if (entries_.size() < floats) entries_.resize(floats);
    if (drafted) sure_left_ = sure;
}

void Journal::run(int head, const float* from, float* state, const std::vector<HeadInput>& tokens) {
    thread_local std::vector<float> spare;
    spare.resize((size_ + 1) * size_);
    float* draft_state = spare.data();
    float* unkept_deltas = draft_state + size_ * size_;

    const int count = tokens.size();
    const int sure = sure_of(count);
    if (accepted_ || (!sure && from != state)) {
        replay(head, accepted_, from, state);
        from = state;
    }
    if (held_) {
        replay(head, held_, from, draft_state);
        from = draft_state;
    }
    for (int t = 0; t < count; ++t) {
        const HeadInput& input = tokens[t];
        Update update = {std::exp(input.log_decay), unkept_deltas, input.key};
        if (t >= sure) {
            float* kept = entry(held_ + t - sure, head);
            std::copy_n(input.key, size_, kept);
            update.deltas = kept + size_;
            kept[2 * size_] = update.decay;
        }
        float* to = t < sure ? state : draft_state;
        kernel_.advance(from, to, size_,
                        {input.query, input.value, input.strength, update, input.result});
        from = to;
    }
}

void Journal::note_pass(int tokens) {
    const int sure = sure_of(tokens);
    accepted_ = 0;
    held_ += tokens - sure;
    if (sure_left_ != INT_MAX) sure_left_ -= sure;
}

void Journal::settle(float* state) {
    if (const int tokens = accepted_ + held_) {
        for (int head = 0; head < heads_; ++head) {
            float* of_head = state + head * size_ * size_;
            replay(head, tokens, of_head, of_head);
        }
    }
    clear();
}

void Journal::clear() {
    sure_left_ = INT_MAX;
    accepted_ = 0;
    held_ = 0;
}

float* Journal::entry(int token, int head) {
    return &entries_.at((static_cast<size_t>(token) * heads_ + head) * entry_floats(size_));
}

void Journal::replay(int head, int tokens, const float* from, float* to) {
    std::vector<Update> updates;
    for (int token = 0; token < tokens; ++token) {
        float* kept = entry(token, head);
        updates.push_back({kept[2 * size_], kept + size_, kept});
    }
    kernel_.replay(from, to, size_, updates.data(), tokens);
}

}  // namespace spectune
