// llama.cpp's chat templates, and the sessions that they make of a conversation, in JSON.
// Only helper processes call these, on one thread.
#include <chat.h>
#include <log.h>

#include <cstdio>

#include "common/shim.h"

using json = common_json;
using spectune::guarded;

struct Templates {
    const llama_vocab* vocab;
    common_chat_templates_ptr parsed;
};

struct Session {
    const llama_vocab* vocab;
    common_chat_session chat;
    common_chat_parser_params parser;
};

namespace {

// The text lasts until the next call.
template <typename Work>
const char* as_json(Work work) {
    static std::string text;
    return guarded<const char*>(nullptr, [&] { return (text = work().dump_safe()).c_str(); });
}

common_chat_templates_inputs inputs_of(const json& given) {
    common_chat_templates_inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(given.at("messages"));
    inputs.tools = common_chat_tools_parse_oaicompat(given.at("tools"));
    inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(given.at("tool_choice"));
    inputs.parallel_tool_calls = given.at("parallel_calls").get<bool>();
    inputs.json_schema = given.at("schema").is_null() ? "" : given.at("schema").dump();
    inputs.add_generation_prompt = given.at("adds_generation_prompt").get<bool>();
    inputs.continue_final_message = common_chat_continuation_parse(given.at("continues"));
    inputs.reasoning_format = given.at("splits_thinking").get<bool>()
                                  ? COMMON_REASONING_FORMAT_DEEPSEEK
                                  : COMMON_REASONING_FORMAT_NONE;
    inputs.enable_thinking = given.at("thinks").get<bool>();
    inputs.use_jinja = given.at("is_jinja").get<bool>();
    inputs.force_pure_content = given.at("skips_parsing").get<bool>();
    for (const auto& [name, value] : given.at("variables").items()) {
        inputs.chat_template_kwargs[name] = value.dump();
    }
    return inputs;
}

json triggers_of(const common_params_sampling& sampling) {
    json patterns = json::array(), tokens = json::array();
    for (const auto& each : sampling.grammar_triggers) {
        switch (each.type) {
            case COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN:
                tokens.push_back(each.token);
                break;
            case COMMON_GRAMMAR_TRIGGER_TYPE_WORD:
                patterns.push_back(regex_escape(each.value));
                break;
            case COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN:
                patterns.push_back(each.value);
                break;
            case COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL:
                patterns.push_back("^(?:" + each.value + ")$");
                break;
        }
    }
    return json{{"patterns", patterns}, {"tokens", tokens}};
}

}  // namespace

// Only the vocabulary and the metadata, of a GGUF file that is in memory. No device is touched, and
// the model is never freed.
SPECTUNE_EXPORT llama_model* spectune_chat_model(char* gguf, size_t size,
                                                 const llama_model_kv_override* overrides) {
    return guarded<llama_model*>(nullptr, [&] {
        common_log_set_verbosity_thold(-1);  // Its first line would start a thread.
        static ggml_backend_dev_t none[] = {nullptr};
        auto params = llama_model_default_params();
        params.vocab_only = true;
        params.devices = none;
        params.kv_overrides = overrides;
        params.load_mode = LLAMA_LOAD_MODE_NONE;
        FILE* file = fmemopen(gguf, size, "rb");
        if (!file) throw std::bad_alloc();
        auto* model = llama_model_load_from_file_ptr(file, params);
        fclose(file);
        if (!model) throw std::runtime_error("the model's vocabulary could not be loaded");
        return model;
    });
}

// An empty `source` is the model's own template.
SPECTUNE_EXPORT Templates* spectune_chat_templates(const llama_model* model, const char* source) {
    return guarded<Templates*>(nullptr, [&] {
        try {
            return new Templates{llama_model_get_vocab(model),
                                 common_chat_templates_init(model, source)};
        } catch (const std::exception&) {  // It has lost its reason, which a bare parse gives.
            const char* text = *source ? source : llama_model_chat_template(model, nullptr);
            const common_chat_template again(text ? text : "", "", "");
            throw;
        }
    });
}

SPECTUNE_EXPORT const char* spectune_chat_describe(const Templates* templates) {
    return as_json([&] {
        return json{{"source", common_chat_templates_source(templates->parsed.get())},
                    {"caps", common_chat_templates_get_caps(templates->parsed.get())}};
    });
}

// 1 or 0, and -1 if the template refuses even one plain message.
SPECTUNE_EXPORT int spectune_chat_can_think(const Templates* templates) {
    return guarded<int>(
        -1, [&] { return common_chat_templates_support_enable_thinking(templates->parsed.get()); });
}

SPECTUNE_EXPORT Session* spectune_chat_session(const Templates* templates, const char* inputs) {
    return guarded<Session*>(nullptr, [&] {
        const auto* vocab = templates->vocab;
        common_chat_session chat(templates->parsed.get(), vocab, inputs_of(json::parse(inputs)));
        common_chat_parser_params parser;
        parser.format = chat.format();
        parser.parser = chat.parser();
        parser.generation_prompt = common_chat_input_tokenize(vocab, chat.generation_prompt());
        return new Session{vocab, std::move(chat), std::move(parser)};
    });
}

SPECTUNE_EXPORT void spectune_chat_session_free(Session* session) { delete session; }

SPECTUNE_EXPORT const char* spectune_chat_session_describe(const Session* session) {
    return as_json([&] {
        const auto& chat = session->chat;
        common_params_sampling sampling;
        chat.apply_sampling(sampling);
        const auto& preserved = sampling.preserved_tokens;
        return json{
            {"prompt", chat.prompt().str()},
            {"generation_prompt", chat.generation_prompt()},
            {"grammar", chat.grammar()},
            {"triggers", sampling.grammar_lazy ? triggers_of(sampling) : json()},
            {"preserved", std::vector<llama_token>(preserved.begin(), preserved.end())},
            {"stops", chat.additional_stops()},
            {"thinking_start", chat.thinking_start_tag()},
            {"thinking_ends", chat.thinking_end_tags()},
            {"said", chat.msg().to_json_oaicompat()},
        };
    });
}

// The parser as an expression.
SPECTUNE_EXPORT const char* spectune_chat_parser_describe(const Session* session) {
    return as_json([&] {
        const auto& parser = session->chat.parser();
        return json::make(parser.empty() ? "" : parser.dump(parser.root()));
    });
}

// `tokens` has an entry for each byte: the token that starts there, or -1. Without it, the text is
// tokenized as a prompt is.
SPECTUNE_EXPORT const char* spectune_chat_parse(const Session* session, const char* text,
                                                const llama_token* tokens, size_t size,
                                                bool is_partial) {
    return as_json([&] {
        common_chat_input input(std::string(text, size));
        if (tokens) {
            input.tokens.assign(tokens, tokens + size);
        } else {
            input = common_chat_input_tokenize(session->vocab, input.text);
        }
        return common_chat_parse(input, is_partial, session->parser).to_json_oaicompat();
    });
}
