// The operations of a gated delta-net layer that touch its states.
//
// llama.cpp's graph gathers the states, runs GATED_DELTA_NET on them, and copies the new ones back.
// Here that runs on them where they are stored, and the copies are left out.
#include <algorithm>
#include <string_view>

#include "ggml/ops.h"
#include "ggml/states.h"

namespace spectune {
namespace {

// The layer whose stored states or windows this is a view of, if they have journals.
StateLayer* layer_viewed(const ggml_tensor* view) {
    const ggml_tensor* stored = view->view_src;
    if (!stored || std::string_view(stored->name, 6) != "cache_") return nullptr;
    return static_cast<StateLayer*>(stored->extra);
}

// The same, for a view of what was gathered from them.
StateLayer* layer_gathered(const ggml_tensor* view) {
    const ggml_tensor* rows = view->view_src;
    return rows && rows->op == GGML_OP_GET_ROWS ? layer_viewed(rows->src[0]) : nullptr;
}

StateLayer* layer_of_states(const ggml_tensor* view) {
    StateLayer* layer = layer_viewed(view);
    return layer && layer->states == view->view_src ? layer : nullptr;
}

struct WithoutScratch : ggml::cpu::tensor_traits {
    bool work_size(int, const ggml_tensor*, size_t&) override { return false; }
};

// Returning false leaves an operation to stock, which is how states move between rows.
struct Gather : WithoutScratch {
    bool compute_forward(ggml_compute_params*, ggml_tensor* op) override {
        return layer_viewed(op->src[0])->is_in_place();
    }
};

struct CopyBack : WithoutScratch {
    bool compute_forward(ggml_compute_params*, ggml_tensor* op) override {
        const bool is_of_other_sequences = layer_gathered(op->src[0]);
        return !is_of_other_sequences || layer_viewed(op->src[1])->is_in_place();
    }
};

// CONCAT, of the convolution's window and the tokens' inputs to it.
struct JoinWindow : WithoutScratch {
    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        const Team team = team_of(params);
        const ggml_tensor* window = op->src[0];
        const ggml_tensor* inputs = op->src[1];
        StateLayer& layer = *layer_gathered(window);
        const int64_t channels = op->ne[1];
        const int tokens = inputs->ne[0];
        const int64_t token_floats = inputs->nb[0] / sizeof(float);
        const int columns = layer.window_columns;
        for (int place = 0; place < op->ne[2]; ++place) {
            LayerDraft& draft = layer.draft_at(place);
            const int sure = draft.journal.sure_of(tokens);
            float* kept = draft.columns.data() + draft.journal.held() * channels;
            const int kept_columns = sure < tokens ? columns + tokens - sure : 0;
            for (int64_t at = team.first_of(channels); at < team.end_of(channels); ++at) {
                float* joined = row_at<float>(op, at, place);
                const float* before = row_at<float>(window, at, place);
                const float* input = row_at<float>(inputs, at, place);
                for (int i = 0; i < columns + tokens; ++i) {
                    joined[i] = i < columns ? before[i] : input[(i - columns) * token_floats];
                }
                for (int i = 0; i < kept_columns; ++i) kept[i * channels + at] = joined[sure + i];
            }
        }
        return true;
    }
};

struct DeltaRule : WithoutScratch {
    enum Source { queries, keys, values, log_decays, strengths, gathered };

    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        const Team team = team_of(params);
        ggml_tensor* const* src = op->src;
        StateLayer& layer = *layer_gathered(src[gathered]);
        const auto [size, heads, tokens, sequences] = src[values]->ne;
        const bool is_in_place = layer.is_in_place();
        std::vector<HeadInput> inputs(tokens);
        const int64_t end = team.end_of(sequences * heads);
        for (int64_t at = team.first_of(sequences * heads); at < end; ++at) {
            const int place = at / heads;
            const int head = at % heads;
            for (int t = 0; t < tokens; ++t) {
                inputs[t] = {
                    row_at<float>(src[queries], head % src[queries]->ne[1], t, place),
                    row_at<float>(src[keys], head % src[keys]->ne[1], t, place),
                    row_at<float>(src[values], head, t, place),
                    *row_at<float>(src[log_decays], head, t, place),
                    *row_at<float>(src[strengths], head, t, place),
                    row_at<float>(op, place * tokens + t) + head * size,
                };
            }
            float* state = layer.state_at(place) + head * size * size;
            const float* from = is_in_place ? state : row_at<float>(src[gathered], 0, head, place);
            layer.draft_at(place).journal.run(head, from, state, inputs);
        }
        team.meet();
        if (team.thread > 0) return true;
        for (int place = 0; place < sequences; ++place) {
            layer.draft_at(place).journal.note_pass(tokens);
        }
        return true;
    }
};

}  // namespace

ggml::cpu::tensor_traits* delta_net_op(const ggml_tensor* op) {
    static Gather gather;
    static CopyBack copy_back;
    static JoinWindow join_window;
    static DeltaRule delta_rule;
    switch (op->op) {
        case GGML_OP_GET_ROWS:
            return layer_of_states(op->src[0]) ? &gather : nullptr;
        case GGML_OP_CPY:
            return layer_of_states(op->src[1]) ? &copy_back : nullptr;
        case GGML_OP_CONCAT:
            return layer_gathered(op->src[0]) ? &join_window : nullptr;
        case GGML_OP_GATED_DELTA_NET:
            return layer_gathered(op->src[DeltaRule::gathered]) ? &delta_rule : nullptr;
        default:
            return nullptr;
    }
}

}  // namespace spectune
