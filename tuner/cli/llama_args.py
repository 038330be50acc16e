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
from spectune.tuner.config.settings import SettingsError, gather, llama_variables
from spectune.tuner.config.spellings import flag

_ATTACHED = re.compile(r"(-[A-Za-z])[^A-Za-z=-].*")
"""A value straight after a short flag, as in -c4096."""
_FLAG = re.compile(r"--?[A-Za-z]")
_ONCE_SWITCHES = ("-fa", "--flash-attn", "--log-colors")
"""These flags take a value, but guides still show them with none."""
_FLAGS = {name: known for known in (*RULES, *SYNONYMS) for name in known.spellings}


class LlamaServerCommand(click.Command):
    """A command that takes a whole llama-server command line, and its variables."""


def unused_flags(context: click.Context) -> dict[str, list[str]]:
    """Returns the flags and variables that were accepted and set nothing, by the reason why."""
    unused: dict[str, list[str]] = context.meta.setdefault(__name__, {})
    return unused


def normalize_args(command: click.Command, words: list[str], parent: click.Context) -> list[str]:
    """Returns the words in the spellings that `command` declares.

    Everything that the command cannot take is raised in one error.
    """
    context = click.Context(command, parent, info_name=command.name)
    if isinstance(command, click.Group):
        subcommand = command.commands.get(words[0]) if words else None
        if subcommand:
            return [words[0], *normalize_args(subcommand, words[1:], context)]
        return words
    return _Reader(context, words).read()


class _Reader:
    def __init__(self, context: click.Context, words: list[str]) -> None:
        self._context = context
        self._unread = deque(words)
        parameters = context.command.get_params(context)
        self._options: dict[str, click.Option] = {}
        for parameter in parameters:
            if isinstance(parameter, click.Option):
                for name in (*parameter.opts, *parameter.secondary_opts):
                    self._options[name] = parameter
        self._takes_arguments = any(
            isinstance(parameter, click.Argument) for parameter in parameters
        )
        self._is_server = isinstance(context.command, LlamaServerCommand)
        self._words: list[str] = []
        self._obstacles: list[str] = []

    def read(self) -> list[str]:
        previous_name = self._context.command.name
        while self._unread:
            word = self._unread.popleft()
            if word == "--":
                self._words += [word, *self._unread]
                break
            if word.startswith("-") and word != "-":
                previous_name = self._read_flag(word)
            elif self._takes_arguments:
                self._words.append(word)
            else:
                self._obstacles.append(f"There is a stray word after {previous_name}.")
        is_misused = bool(self._obstacles)
        if self._is_server and not {"-h", "--help"} & {*self._words}:
            self._read_variables()
        if self._obstacles:
            self._refuse(is_misused)
        return self._words

    def _read_flag(self, word: str) -> str:
        """Reads a flag together with its values, and returns the flag's name."""
        attached = _ATTACHED.fullmatch(word)
        if attached and attached[1] in self._options:
            self._words.append(word)
            return attached[1]

        name, equals, value = word.partition("=")
        if name.startswith("--"):
            name = name.replace("_", "-")
        if name == "--usage":
            name = "--help"
        given = [value] if equals else []
        known = _FLAGS.get(name)

        if option := self._options.get(name):  # A setting wins over the tables.
            if option.is_flag:
                self._words.append(name + equals + value)
            elif values := self._values(name, 1, given):
                self._words += [name, *values]
        elif isinstance(known, Synonym) and self._has_settings_of(known):
            values = self._values(name, known.arity, given)
            if len(values) == known.arity:
                self._words += _as_words(known.meaning("".join(values)))
        elif isinstance(known, Rule) and (self._is_server or known.is_refused):
            values = self._values(name, known.arity, given)
            self._judge(known, name, "".join(values))
        else:
            name = name.split()[0]
            self._skip_unknown(name)
        return name

    def _has_settings_of(self, synonym: Synonym) -> bool:
        return all(flag(setting) in self._options for setting in synonym.settings)

    def _skip_unknown(self, name: str) -> None:
        """Notes an unknown flag as an obstacle, and passes over its values."""
        shown = [spelling for spelling, option in self._options.items() if not option.hidden]
        close = difflib.get_close_matches(name, shown, n=1, cutoff=0.8)
        hint = f" Did you mean {close[0]}?" if close else ""
        self._obstacles.append(f"{name} is not supported.{hint}")
        while self._has_value():
            self._unread.popleft()

    def _values(self, name: str, arity: int, given: list[str]) -> list[str]:
        if name in _ONCE_SWITCHES and not given and not self._has_value():
            return ["on"]
        while len(given) < arity and self._unread:
            given = [*given, self._unread.popleft()]
        if len(given) != arity:
            expected = ("no value", "a value", "two values")[arity]
            self._obstacles.append(f"{name} takes {expected}.")
        return given

    def _has_value(self) -> bool:
        return bool(self._unread) and not _FLAG.match(self._unread[0])

    def _read_variables(self) -> None:
        known = {name for setting in Config.model_fields for name in llama_variables(setting)}
        for rule in RULES:
            name = rule.variable_in(os.environ)
            if name and name not in known:
                self._judge(rule, name, os.environ[name])
        for llama_flag in (*RULES, *SYNONYMS):
            known.update(llama_flag.variables)
        for name, value in sorted(os.environ.items()):
            if name.startswith(PREFIX) and value and name not in known:
                self._note(name, "llama-server has no such variable either")

    def _judge(self, rule: Rule, name: str, value: str) -> None:
        if rule.refuses(value):
            self._obstacles.append(f"{name} is not supported: {rule.reason}.")
        elif rule.is_refused:
            self._note(name, "that value turns it off")
        else:
            self._note(name, rule.reason)

    def _note(self, name: str, reason: str) -> None:
        unused_flags(self._context).setdefault(reason, []).append(name)

    def _refuse(self, is_misused: bool) -> NoReturn:
        """Raises the obstacles and any bad values of other flags, so one more try is enough."""
        context = self._context
        obstacles = self._obstacles
        given = context.command.make_context(
            context.info_name, self._words, context.parent, resilient_parsing=True
        ).params
        try:
            if "config_file" in given:
                settings = {name: given[name] for name in given.keys() & Config.model_fields}
                gather(given["config_file"], settings)
        except SettingsError as error:
            obstacles += error.obstacles
        except ConfigError as error:
            obstacles.append(str(error))
        if is_misused:
            raise click.UsageError(str(SettingsError(obstacles)), context)
        raise SettingsError(obstacles)


def _as_words(settings: dict[str, str | bool]) -> list[str]:
    words = []
    for name, value in settings.items():
        if isinstance(value, str):
            words.append(f"{flag(name)}={value}")
        else:
            words.append(flag(name if value else f"no_{name}"))
    return words
