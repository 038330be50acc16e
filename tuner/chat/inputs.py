"""What llama.cpp is given for a conversation: the request over the flags, as in llama-server."""

from typing import Any

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import ConfigError, RequestError
from spectune.runtime.structured.chat.template import ChatTemplate
from spectune.runtime.structured.chat.values import Chat, Json
from spectune.runtime.structured.grammar.source import Schema
from spectune.tuner.chat.conversation import Conversation
from spectune.tuner.config.chat import ChatConfig
from spectune.tuner.util.reading import read_text


def template_of(config: ChatConfig, weights: Weights) -> ChatTemplate:
    """Loads the chat template. A fault in one that the user names stops the daemon's start."""
    path = config.chat_template_file
    if path and config.chat_template is not None:
        raise ConfigError("Give --chat-template or --chat-template-file, not both.")
    source = read_text(path) if path else config.chat_template
    template = ChatTemplate(weights, source or "", config.jinja)
    if source is None:
        return template
    fault = template.describe().fault if source.strip() else "empty"
    if fault:
        raise ConfigError(f"{path or '--chat-template'} is not a Jinja chat template: {fault}")
    return template


def chat_of(conversation: Conversation, config: ChatConfig, template: ChatTemplate) -> Chat:
    description = template.describe()
    grammar = conversation.grammar
    if conversation.tools and not template.is_jinja:
        raise RequestError("tools needs a Jinja chat template, and the daemon runs without one.")
    variables = _default_variables(config) | dict(conversation.variables)
    adds_generation_prompt = bool(variables.pop("add_generation_prompt", True))
    variables.pop("messages", None)
    thinks = variables.get("enable_thinking", description.can_think)
    if isinstance(thinks, str):
        raise RequestError(f"enable_thinking must be true or false, not {thinks[:20]!r}.")
    if _is_effortless(variables, description.caps):
        thinks = False
        variables["enable_thinking"] = False
    continues = conversation.continuation(config.prefill_assistant)
    splits_thinking = conversation.splits_thinking
    if splits_thinking is None:
        splits_thinking = config.reasoning_format != "none"
    parallel = conversation.parallel_calls
    if parallel is None:
        parallel = bool(description.caps.get("supports_parallel_tool_calls"))
    return Chat(
        messages=conversation.messages_to_render(bool(continues)),
        tools=[tool.for_template() for tool in conversation.tools],
        tool_choice="required" if conversation.named_tool else conversation.tool_choice,
        named_tool=conversation.named_tool,
        parallel_calls=parallel and not conversation.named_tool,
        schema=grammar.document if isinstance(grammar, Schema) else None,
        has_grammar=bool(grammar) and not isinstance(grammar, Schema),
        variables=variables,
        adds_generation_prompt=adds_generation_prompt and not continues,
        continues=continues,
        thinks=bool(thinks),
        splits_thinking=splits_thinking,
        skips_parsing=config.skip_chat_parsing,
        is_jinja=template.is_jinja,
    )


def _default_variables(config: ChatConfig) -> dict[str, Any]:
    variables: dict[str, Any] = {"preserve_reasoning": config.reasoning_preserve}
    if config.reasoning != "auto":
        variables["enable_thinking"] = config.reasoning == "on"
    if config.reasoning_effort != "default":
        variables["reasoning_effort"] = config.reasoning_effort
    return variables | (config.chat_template_kwargs or {})


def _is_effortless(variables: dict[str, Any], caps: Json) -> bool:
    """An effort of none turns thinking off. Only a template that knows that level is told it."""
    effort = variables.get("reasoning_effort")
    levels = caps.get("reasoning_effort_levels", [])
    if effort == "none":
        if effort not in levels:
            del variables["reasoning_effort"]
        return True
    if effort in caps.get("reasoning_effort_rejected", []):
        known = ", ".join(levels)
        raise RequestError(f"The chat template has no reasoning effort {effort!r}. It has {known}.")
    return False
