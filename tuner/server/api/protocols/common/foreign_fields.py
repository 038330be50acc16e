"""Fields that other well-known servers read, and that change the answer.

Ignored, one would give a 200 that is not what was asked for. So each works, or is refused with the
name of ours. Some front ends send every server's spelling at once, and then ours wins.
"""

from collections.abc import Container
from typing import Any, NamedTuple

from pydantic_core import from_json

_SYNONYMS = {
    "json_schema": "guided_json",
    "grammar": "guided_grammar ebnf grammar_string",
    "stop": "stop_sequences stop_sequence stopping_strings",
    "max_tokens": "max_new_tokens num_predict",
    "repeat_penalty": "repetition_penalty rep_pen",
    "repeat_last_n": "repetition_penalty_range rep_pen_range",
    "typical_p": "typical",
    "ignore_eos": "ban_eos_token",
}
"""Our name maps to those of vLLM, SGLang, Ollama, KoboldCpp and text-generation-webui."""
_OUR_NAMES = {
    "max_tokens": ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"]
}
_MAX_SCHEMA_CHARACTERS = 2**20


class _Refusal(NamedTuple):
    names: str
    instead: str
    """The field of ours that does the same job, or the nearest."""
    neutral: tuple[Any, ...] = ()
    """Values that ask for nothing, beside those that are empty, zero or false."""


_REFUSALS = [
    _Refusal("guided_regex guided_choice regex structured_outputs structural_tag", "grammar"),
    _Refusal("grammar_lazy grammar_triggers", "tools"),
    _Refusal("stop_token_ids stop_regex", "stop"),
    _Refusal("include_stop_str_in_output no_stop_trim", "stop, whose string is always left out"),
    _Refusal("bad_words banned_strings banned_tokens custom_token_bans", "logit_bias"),
    _Refusal("allowed_token_ids logits_processors", "logit_bias"),
    _Refusal("min_tokens min_new_tokens", "ignore_eos"),
    _Refusal("no_repeat_ngram_size", "dry_multiplier"),
    _Refusal("top_a smoothing_factor epsilon_cutoff eta_cutoff", "min_p"),
    _Refusal("tfs tfs_z", "min_p", neutral=(1,)),
    _Refusal("use_beam_search", "n"),
    _Refusal("num_beams", "n", neutral=(1,)),
    _Refusal("prompt_logprobs", "echo with logprobs, at /v1/completions"),
    _Refusal("truncate_prompt_tokens", "a shorter prompt"),
    _Refusal("chat_template", "chat_template_kwargs, or the daemon's --chat-template-file"),
    _Refusal("documents", "chat_template_kwargs"),
    _Refusal("function_call", "tool_choice", neutral=("none", "auto")),
    _Refusal("format", "response_format"),
    _Refusal("options", "temperature, top_p and the like, at the top level"),
]


def translate_fields(body: dict[str, Any], our_fields: Container[str]) -> dict[str, Any]:
    """Returns the body with our names beside other servers'. Raises for a field that has none."""
    _refuse_unsupported(body, our_fields)
    translated = _values_of_synonyms(body)
    schema = translated.get("json_schema")
    if isinstance(schema, str) and len(schema) <= _MAX_SCHEMA_CHARACTERS:
        translated["json_schema"] = from_json(schema)
    if "repeat_penalty" in translated and body.get("repeat_last_n") is None:
        translated.setdefault("repeat_last_n", -1)  # Theirs looks at the whole text.
    return body | translated


def _refuse_unsupported(body: dict[str, Any], our_fields: Container[str]) -> None:
    for refusal in _REFUSALS:
        if refusal.instead == "logit_bias" and body.get("logit_bias"):
            continue
        for name in refusal.names.split():
            value = body.get(name)
            if value and value not in refusal.neutral and name not in our_fields:
                raise ValueError(f"{name} is not supported: use {refusal.instead}")


def _values_of_synonyms(body: dict[str, Any]) -> dict[str, Any]:
    """Returns, under our names, the values that the body gives only under other servers' names."""
    found = {}
    for our_name, synonyms in _SYNONYMS.items():
        spellings = _OUR_NAMES.get(our_name, [our_name])
        has_ours = any(body.get(name) is not None for name in spellings)
        values = [body[name] for name in synonyms.split() if body.get(name)]
        if values and not has_ours:
            found[our_name] = values[0]
    return found


def thinking_variables(body: dict[str, Any]) -> dict[str, Any]:
    """Returns the template's variables that other chat APIs' fields for thinking stand for."""
    variables = {}
    for name in "think", "enable_thinking":
        if isinstance(body.get(name), bool):
            variables["enable_thinking"] = body[name]

    thinking = body.get("thinking")
    if isinstance(thinking, dict) and thinking.get("type") in ("enabled", "disabled"):
        variables["enable_thinking"] = thinking["type"] == "enabled"

    reasoning = body.get("reasoning")
    if not isinstance(reasoning, dict):
        reasoning = {}
    if isinstance(reasoning.get("enabled"), bool):
        variables["enable_thinking"] = reasoning["enabled"]
    for effort in reasoning.get("effort"), body.get("reasoning_effort"):
        if effort and isinstance(effort, str):
            variables["reasoning_effort"] = effort
    return variables
