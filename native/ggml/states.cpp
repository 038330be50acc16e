#include "ggml/states.h"

#include "ggml/ops.h"
#include "llama-memory-hybrid.h"

namespace spectune {
namespace {

llama_memory_recurrent& recurrent_memory(llama_context* context) {
    return *dynamic_cast<llama_memory_hybrid&>(*llama_get_memory(context)).get_mem_recr();
}

}  // namespace

LayerDraft& StateLayer::draft_at(int place) {
    return drafts[*memory.cells[memory.head + place].seq_id.begin()];
}

float* StateLayer::state_at(int place) const { return row_at<float>(states, memory.head + place); }

bool StateLayer::is_in_place() const {
    for (uint32_t cell = memory.head; cell < memory.head + memory.n; ++cell) {
        if (memory.cells[cell].src0 != static_cast<int32_t>(cell)) return false;
    }
    return true;
}

States::States(llama_context* context, const Isa& isa, int head_size, int window_columns)
    : memory_(recurrent_memory(context)) {
    for (size_t number = 0; number < memory_.s_l.size(); ++number) {
        ggml_tensor* states = memory_.s_l[number];
        if (!states) continue;
        const int heads = states->ne[0] / (head_size * head_size);
        const LayerDraft empty = {{isa.delta_net, heads, head_size}, {}};
        const std::vector<LayerDraft> drafts(memory_.size, empty);
        layers_.push_back({memory_, memory_.r_l[number], states, window_columns, drafts});
    }
    for (StateLayer& layer : layers_) layer.windows->extra = layer.states->extra = &layer;
}

States::~States() {
    for (StateLayer& layer : layers_) layer.windows->extra = layer.states->extra = nullptr;
}

void States::begin(int sequence, int sure, int drafted) {
    for (StateLayer& layer : layers_) {
        LayerDraft& draft = layer.drafts[sequence];
        const size_t floats = (layer.window_columns + drafted) * layer.channels();
        if (draft.columns.size() < floats) draft.columns.resize(floats);
        draft.journal.begin(sure, drafted);
    }
}

void States::settle(int sequence) {
    if (memory_.cells[sequence].tail < 0) return;
    for (StateLayer& layer : layers_) {
        layer.drafts[sequence].journal.settle(row_of(layer.states, sequence));
    }
}

void States::clear(int sequence) {
    for (StateLayer& layer : layers_) layer.drafts[sequence].journal.clear();
}

bool States::drop(int sequence, int tokens) {
    for (const StateLayer& layer : layers_) {
        if (layer.drafts[sequence].journal.held() < tokens) return false;
    }
    for (StateLayer& layer : layers_) {
        LayerDraft& draft = layer.drafts[sequence];
        draft.journal.drop(tokens);
        const int64_t channels = layer.channels();
        const float* columns = draft.columns.data() + draft.journal.held() * channels;
        float* window = row_of(layer.windows, sequence);
        for (int column = 0; column < layer.window_columns; ++column) {
            for (int64_t channel = 0; channel < channels; ++channel) {
                window[channel * layer.window_columns + column] = *columns++;
            }
        }
    }
    memory_.cells[memory_.cells[sequence].tail].pos -= tokens;
    return true;
}

// A cell that llama.cpp has moved keeps its data in the old row until the next pass.
float* States::row_of(const ggml_tensor* tensor, int sequence) const {
    const int32_t cell = memory_.cells[sequence].tail;
    const int32_t source = memory_.cells[cell].src;
    return row_at<float>(tensor, source < 0 ? cell : source);
}

}  // namespace spectune
