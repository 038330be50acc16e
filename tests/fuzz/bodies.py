"""Requests that are nearly right, for every route that reads a body."""

import json

from fuzz import grammars
from fuzz.mutations import mutated, mutated_bytes
from support.chat import WEATHER, tool

SAMPLING = {
    "temperature": 0.7,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "repeat_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "repeat_last_n": 8,
    "logit_bias": {"5": 1.5, "w1": False},
    "seed": 1,
    "stop": ["w3", "\n"],
    "stream": True,
    "stream_options": {"include_usage": True},
    "ignore_eos": True,
    "timings_per_token": True,
    "speculative": {"n_max": 2, "p_min": 0.5},
    "n": 2,
    "n_indent": 1,
    "t_max_predict_ms": 50,
    "return_progress": True,
    "response_fields": ["content", "timings/prompt_n"],
}
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"days": 1}'}}
MESSAGES = [
    {"role": "system", "content": "w1"},
    {"role": "user", "content": [{"type": "text", "text": "w2"}]},
    {"role": "assistant", "content": None, "reasoning_content": "w4", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "w3"},
    {"role": "assistant", "content": "w5"},
]
REFERENCE = {"type": "tool_reference", "tool_name": "f"}
BLOCKS = [
    {"role": "user", "content": "w1"},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "w2"}]},
    {"role": "system", "content": [{"type": "web_search_tool_result", "content": []}]},
    {
        "role": "user",
        "content": [{"type": "tool_result", "content": [REFERENCE, {"type": "image"}]}],
    },
]
FUNCTION = {"type": "function", "name": "f", "parameters": WEATHER, "defer_loading": True}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "w1"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "w2"}]},
    {"type": "function_call", "call_id": "c", "namespace": "n", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c", "output": [{"text": "w3"}]},
    {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "w4"},
    {"type": "tool_search_call", "call_id": "e", "arguments": {"query": "w5"}},
    {"type": "tool_search_output", "call_id": "e", "tools": [FUNCTION]},
    {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "w6"}]},
]
RESPONSES = {
    "instructions": "w1",
    "tools": [
        {"type": "namespace", "name": "n", "tools": [FUNCTION]},
        {"type": "custom", "name": "g", "format": {"syntax": "regex", "definition": "a+"}},
        {"type": "tool_search", "execution": "client", "parameters": WEATHER},
        {"type": "web_search"},
    ],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "tool_search"}],
    },
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "schema": WEATHER}},
    "extra_params": {"thinking_budget_tokens": 2},
}
INFILL = {"input_prefix": "w1", "input_suffix": [5], "input_extra": [{"text": "w2"}]}
CHAT = {
    "tools": [tool("f", WEATHER)],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "parallel_tool_calls": True,
    "response_format": {"type": "json_schema", "json_schema": {"schema": WEATHER}},
    "chat_template_kwargs": {"enable_thinking": False},
    "logprobs": True,
    "top_logprobs": 2,
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "w1"}],
    "tools": [{"name": "f", "input_schema": WEATHER, "defer_loading": True}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "enabled", "budget_tokens": 5},
    "stop_sequences": ["w9"],
}


def request(random):
    """A route, and the bytes to post to it."""
    route, body = _valid(random)
    kind = random.random()
    data = json.dumps(mutated(random, body) if kind < 0.7 else body).encode()
    return route, mutated_bytes(random, data) if kind > 0.92 else data


def _valid(random):
    def some(fields):
        return {name: each for name, each in fields.items() if random.random() < 0.3}

    common, messages = {"max_tokens": 8, **some(SAMPLING)}, MESSAGES[: random.randint(1, 5)]
    chat = {"messages": messages, **some(CHAT)}
    prompt = random.choice(["w1 w2", [1, 5, "w1"], ["w1", [1, 5], {"prompt_string": "w2"}]])
    responses = {"input": ITEMS[: random.randint(1, len(ITEMS))], **some(RESPONSES)}
    makers = [
        lambda: ("/v1/chat/completions", common | chat),
        lambda: ("/v1/messages", common | {"messages": BLOCKS, **some(ANTHROPIC)}),
        lambda: ("/v1/completions", common | {"prompt": prompt, **some({"logprobs": 2})}),
        lambda: ("/v1/completions", common | {"prompt": prompt, "echo": True, "logprobs": 1}),
        lambda: ("/v1/responses", common | responses),
        lambda: ("/v1/responses/input_tokens", responses),
        lambda: ("/infill", common | INFILL),
        lambda: ("/completion", common | {"prompt": prompt, **some({"n_probs": 2})}),
        lambda: ("/completion", common | {"prompt": prompt, "grammar": grammars.gbnf(random)}),
        lambda: (
            "/completion",
            common | {"prompt": prompt, "json_schema": grammars.schema(random)},
        ),
        lambda: (
            "/v1/chat/completions",
            common | chat | {"tools": [tool("f", grammars.schema(random))]},
        ),
        lambda: (random.choice(["/apply-template", "/v1/chat/completions/input_tokens"]), chat),
        lambda: ("/v1/messages/count_tokens", {"messages": BLOCKS, **some(ANTHROPIC)}),
        lambda: ("/tokenize", {"content": "w1 é", "with_pieces": True, "add_special": True}),
        lambda: ("/detokenize", {"tokens": [1, 5, 300]}),
        lambda: (
            random.choice(["/generate", "/generate/stream"]),
            {"prompt": "w1", "K": 2, "mode": "auto", "max_new_tokens": 8, "detail": True},
        ),
    ]
    return random.choice(makers)()
