"""Reads a command line as llama-server would, before click does.

Left alone, click takes a flag that it lacks for a bundle of short ones: -mm would set the model to
"m". And no message here repeats a value, which may be a key.
"""

import difflib
import os
import re
from collections.abc import Iterator
from itertools import islice

import click

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Config
from spectune.tuner.config.llama_flags import (
    IMPLIED_FLAGS,
    PREFIX,
    SELF_TUNED,
    SHORTHANDS,
    ImpliedFlag,
    advice,
)
from spectune.tuner.config.settings import Command, llama_variables

_ATTACHED = re.compile(r"(-[A-Za-z])[^A-Za-z=-].*")
"""A value straight after a short flag, as in -c4096."""
_TRUE = ("on", "enabled", "true", "1")
_FALSE = ("off", "disabled", "false", "0")


def normalize_args(command: click.Command, words: list[str], parent: click.Context) -> list[str]:
    """The same words in the spellings that `command` declares. Raises for a flag that it lacks."""
    context = click.Context(command, parent, info_name=command.name)
    if isinstance(command, click.Group):
        if words and (inner := command.commands.get(words[0])):
            return [words[0], *normalize_args(inner, words[1:], context)]
        return words
    return list(_normalized(command, iter(words), context))


def _normalized(
    command: click.Command, words: Iterator[str], context: click.Context
) -> Iterator[str]:
    parameters = command.get_params(context)
    options = {
        name: each
        for each in parameters
        if isinstance(each, click.Option)
        for name in (*each.opts, *each.secondary_opts)
    }
    takes_arguments = any(isinstance(each, click.Argument) for each in parameters)
    name = command.name or ""
    for word in words:
        if word == "--":
            yield from (word, *words)
        elif word == "-" or not word.startswith("-"):
            if not takes_arguments:
                raise click.UsageError(f"There is a stray word after {name}.", context)
            yield word
        elif (attached := _ATTACHED.fullmatch(word)) and attached[1] in options:
            yield word
        else:
            name, equals, value = _declared(word, options, context).partition("=")
            yield name + equals + value
            if not (equals or options[name].is_flag):
                yield from islice(words, 1)


def _declared(word: str, options: dict[str, click.Option], context: click.Context) -> str:
    typed, equals, value = word.partition("=")
    name = typed.replace("_", "-") if typed.startswith("--") else typed
    meant = name if name in options else SHORTHANDS.get(name, name)
    if meant.partition("=")[0] in options:
        return meant + equals + value
    shown = [each for each, option in options.items() if not option.hidden]
    close = difflib.get_close_matches(name, shown, n=1, cutoff=0.8)
    hint = advice(name) or (f"Did you mean {close[0]}?" if close else "")
    typed = typed.split()[0]
    raise click.UsageError(f"{typed} is not supported. {hint}".strip(), context)


def accepts_llama_servers_flags(command: Command) -> Command:
    """Adds those that set nothing here."""
    for implied in IMPLIED_FLAGS:
        click.option(
            *implied.flags.split(),
            is_flag=implied.value is None,
            hidden=True,
            expose_value=False,
            callback=lambda _, __, value, implied=implied: _check_flag(implied, value),
        )(command)
    for name in SELF_TUNED:
        click.option(
            name, type=click.IntRange(0), hidden=True, expose_value=False, callback=_note_size
        )(command)
    return command


def self_tuned_flags(context: click.Context) -> list[str]:
    """Those of `SELF_TUNED` that this command line has."""
    flags: list[str] = context.meta.setdefault(__name__, [])
    return flags


def check_llama_variables() -> None:
    """Raises for a LLAMA_ARG_* variable that asks for something which would not happen."""
    known = {each for name in Config.model_fields for each in llama_variables(name)}
    for name, value in sorted(os.environ.items()):
        if not (name.startswith(PREFIX) and value) or name in known:
            continue
        if not any(_agrees(implied, name.removeprefix(PREFIX), value) for implied in IMPLIED_FLAGS):
            raise ConfigError(f"{name} is not supported: unset it. {advice(name) or ''}".strip())


def _agrees(implied: ImpliedFlag, name: str, value: str) -> bool:
    if name == f"NO_{implied.variable}":
        return implied.is_negative
    wanted = (implied.value,) if implied.value else _FALSE if implied.is_negative else _TRUE
    return name == implied.variable and value in wanted


def _check_flag(implied: ImpliedFlag, value: object) -> None:
    if implied.value and value not in (None, implied.value):
        raise click.BadParameter(f"only {implied.value} is supported. Here {implied.fact}.")


def _note_size(context: click.Context, option: click.Parameter, size: int | None) -> None:
    if size is not None:
        self_tuned_flags(context).append(option.opts[0])
