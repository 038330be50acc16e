"""Reads a command line as llama-server would, before click does.

Left alone, click stops at the first flag that it lacks, or takes it for a bundle of short ones: -mm
would set the model to "m". And no message here repeats a value, which may be a key.
"""

import difflib
import os
import re
from collections import deque
from typing import NoReturn

import click

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Config
from spectune.tuner.config.llama_flags import PREFIX, SYNONYMS, Synonym
from spectune.tuner.config.llama_rules import RULES, Rule
from spectune.tuner.config.settings import SettingsError, flag, gather, llama_variables

_ATTACHED = re.compile(r"(-[A-Za-z])[^A-Za-z=-].*")
"""A value straight after a short flag, as in -c4096."""
_FLAG = re.compile(r"--?[A-Za-z]")
_ONCE_SWITCHES = ("-fa", "--flash-attn", "--log-colors")
"""Guides still show them with no value."""
_FLAGS = {name: each for each in (*RULES, *SYNONYMS) for name in each.spellings}


class LlamaServerCommand(click.Command):
    """One that takes a whole llama-server command line, and its variables."""


def unused_flags(context: click.Context) -> dict[str, list[str]]:
    """The flags and variables that were accepted and set nothing, by the reason why."""
    unused: dict[str, list[str]] = context.meta.setdefault(__name__, {})
    return unused


def normalize_args(command: click.Command, words: list[str], parent: click.Context) -> list[str]:
    """The same words in the spellings that `command` declares. Raises all that it cannot take."""
    context = click.Context(command, parent, info_name=command.name)
    if isinstance(command, click.Group):
        if words and (inner := command.commands.get(words[0])):
            return [words[0], *normalize_args(inner, words[1:], context)]
        return words
    return _Reader(context, words).read()


class _Reader:
    def __init__(self, context: click.Context, words: list[str]) -> None:
        self._context, self._left = context, deque(words)
        parameters = context.command.get_params(context)
        self._options = {
            name: each
            for each in parameters
            if isinstance(each, click.Option)
            for name in (*each.opts, *each.secondary_opts)
        }
        self._takes_arguments = any(isinstance(each, click.Argument) for each in parameters)
        self._is_server = isinstance(context.command, LlamaServerCommand)
        self._words: list[str] = []
        self._obstacles: list[str] = []

    def read(self) -> list[str]:
        last = self._context.command.name
        while self._left:
            word = self._left.popleft()
            if word == "--":
                self._words += [word, *self._left]
                break
            if word.startswith("-") and word != "-":
                last = self._read_flag(word)
            elif self._takes_arguments:
                self._words.append(word)
            else:
                self._obstacles.append(f"There is a stray word after {last}.")
        is_misused = bool(self._obstacles)
        if self._is_server and not {"-h", "--help"} & {*self._words}:
            self._read_variables()
        if self._obstacles:
            self._refuse(is_misused)
        return self._words

    def _read_flag(self, word: str) -> str:
        """Takes its values too, and returns its name."""
        if (attached := _ATTACHED.fullmatch(word)) and attached[1] in self._options:
            self._words.append(word)
            return attached[1]
        name, equals, value = word.partition("=")
        name = name.replace("_", "-") if name.startswith("--") else name
        name = "--help" if name == "--usage" else name
        given, known = [value] * bool(equals), _FLAGS.get(name)
        if option := self._options.get(name):  # A setting wins over the tables.
            if option.is_flag:
                self._words.append(name + equals + value)
            elif values := self._values(name, 1, given):
                self._words += [name, *values]
        elif isinstance(known, Synonym) and {*map(flag, known.settings)} <= self._options.keys():
            values = self._values(name, known.arity, given)
            if len(values) == known.arity:
                self._words += _as_words(known.meaning("".join(values)))
        elif isinstance(known, Rule) and (self._is_server or known.is_refused):
            self._judge(known, name, "".join(self._values(name, known.arity, given)))
        else:
            name = name.split()[0]
            shown = [each for each, option in self._options.items() if not option.hidden]
            close = difflib.get_close_matches(name, shown, n=1, cutoff=0.8)
            hint = f" Did you mean {close[0]}?" if close else ""
            self._obstacles.append(f"{name} is not supported.{hint}")
            while self._has_value():
                self._left.popleft()
        return name

    def _values(self, name: str, arity: int, given: list[str]) -> list[str]:
        if name in _ONCE_SWITCHES and not given and not self._has_value():
            return ["on"]
        while len(given) < arity and self._left:
            given = [*given, self._left.popleft()]
        if len(given) != arity:
            self._obstacles.append(f"{name} takes {('no value', 'a value', 'two values')[arity]}.")
        return given

    def _has_value(self) -> bool:
        return bool(self._left) and not _FLAG.match(self._left[0])

    def _read_variables(self) -> None:
        known = {each for name in Config.model_fields for each in llama_variables(name)}
        for rule in RULES:
            if (name := rule.variable_in(os.environ)) and name not in known:
                self._judge(rule, name, os.environ[name])
        known |= {name for each in (*RULES, *SYNONYMS) for name in each.variables}
        for name, value in sorted(os.environ.items()):
            if name.startswith(PREFIX) and value and name not in known:
                self._note(name, "llama-server has no such variable either")

    def _judge(self, rule: Rule, name: str, value: str) -> None:
        if rule.refuses(value):
            self._obstacles.append(f"{name} is not supported: {rule.reason}.")
        else:
            self._note(name, "that value turns it off" if rule.is_refused else rule.reason)

    def _note(self, name: str, reason: str) -> None:
        unused_flags(self._context).setdefault(reason, []).append(name)

    def _refuse(self, is_misused: bool) -> NoReturn:
        """With the bad values among the other words, so that one more try is enough."""
        context, obstacles = self._context, self._obstacles
        given = context.command.make_context(
            context.info_name, self._words, context.parent, resilient_parsing=True
        ).params
        try:
            if "config_file" in given:
                settings = {name: given[name] for name in given.keys() & Config.model_fields}
                gather(given["config_file"], settings)
        except ConfigError as error:
            obstacles += error.obstacles if isinstance(error, SettingsError) else [str(error)]
        if is_misused:
            raise click.UsageError(str(SettingsError(obstacles)), context)
        raise SettingsError(obstacles)


def _as_words(settings: dict[str, str | bool]) -> list[str]:
    return [
        f"{flag(name)}={value}" if isinstance(value, str) else flag(name if value else f"no_{name}")
        for name, value in settings.items()
    ]
