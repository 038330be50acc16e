// llama.cpp's own grammars, which know its triggers and its references to tokens.
#include <common.h>
#include <llama-cpp.h>

#include <cmath>

#include "common/shim.h"

using spectune::guarded;

// With a trigger, it binds only from there on.
SPECTUNE_EXPORT llama_sampler* spectune_grammar(const llama_model* model, const char* text,
                                                const char** patterns, size_t pattern_count,
                                                const llama_token* tokens, size_t token_count) {
    return guarded<llama_sampler*>(nullptr, [&] {
        static std::string reason;  // It is given only in the log.
        reason.clear();
        llama_log_set([](ggml_log_level, const char* line, void*) { reason += line; }, nullptr);
        auto* grammar =
            pattern_count + token_count
                ? llama_sampler_init_grammar_lazy_patterns(llama_model_get_vocab(model), text,
                                                           "root", patterns, pattern_count, tokens,
                                                           token_count)
                : llama_sampler_init_grammar(llama_model_get_vocab(model), text, "root");
        llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
        if (!grammar) throw std::runtime_error(reason);
        return grammar;
    });
}

SPECTUNE_EXPORT void spectune_grammar_free(llama_sampler* grammar) { llama_sampler_free(grammar); }

// A copy that has read `tokens`, or null if they do not fit. An end token would abort.
SPECTUNE_EXPORT llama_sampler* spectune_grammar_after(const llama_sampler* grammar,
                                                      const llama_token* tokens, size_t count) {
    return guarded<llama_sampler*>(nullptr, [&] {
        llama_sampler_ptr copy(llama_sampler_clone(grammar));
        for (size_t at = 0; at < count; at++) llama_sampler_accept(copy.get(), tokens[at]);
        return copy.release();
    });
}

// Sets the bit of each of `tokens` that may come next: by its id, or else by its place.
SPECTUNE_EXPORT bool spectune_grammar_filter(llama_sampler* grammar, const llama_token* tokens,
                                             size_t count, bool by_id, uint8_t* bits) {
    return guarded(false, [&] {
        std::vector<llama_token_data> data(count);
        for (size_t at = 0; at < count; at++) data[at] = {tokens[at], 0, 0};
        llama_token_data_array candidates{data.data(), count, -1, false};
        llama_sampler_apply(grammar, &candidates);
        for (size_t at = 0; at < count; at++) {
            const size_t bit = by_id ? tokens[at] : at;
            bits[bit / 8] |= std::isfinite(data[at].logit) << bit % 8;
        }
        return true;
    });
}

// As in a prompt, without BOS. It gives the count, or less than 0 if that is over `room`.
SPECTUNE_EXPORT int32_t spectune_grammar_tokenize(const llama_model* model, const char* text,
                                                  int32_t size, llama_token* tokens, int32_t room) {
    return guarded<int32_t>(-1, [&] {
        return llama_tokenize(llama_model_get_vocab(model), text, size, tokens, room, false, true);
    });
}

// For each token a byte for its kind, two for its size (the low one first), and then its bytes.
SPECTUNE_EXPORT const char* spectune_grammar_pieces(const llama_model* model, size_t* size) {
    enum Kind : char { TEXT, USER_DEFINED, CONTROL, END };
    return guarded<const char*>(nullptr, [&] {
        static std::string table;
        const auto* vocab = llama_model_get_vocab(model);
        table.clear();
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
            const auto piece = common_token_to_piece(vocab, token, true).substr(0, UINT16_MAX);
            const auto attributes = llama_vocab_get_attr(vocab, token);
            Kind kind = TEXT;
            if (attributes & LLAMA_TOKEN_ATTR_USER_DEFINED) kind = USER_DEFINED;
            if (attributes & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN)) kind = CONTROL;
            if (llama_vocab_is_eog(vocab, token)) kind = END;
            table += kind;
            table += static_cast<char>(piece.size() & 0xff);
            table += static_cast<char>(piece.size() >> 8);
            table += piece;
        }
        *size = table.size();
        return table.data();
    });
}
