"""JavaScript's regular expressions, in a form that llguidance and Python both read the same way.

No library does this: they either match with one or write Python's dialect, which differs where it
matters here, in classes and braces. A schema's pattern may match anywhere, but a lexeme is whole.
"""

import re
from dataclasses import dataclass
from functools import cache

from spectune.runtime.structured.grammar.source import unusable

MAX_PATTERN_CHARACTERS = 4096
"""zod's longest, for IPv6, has under a thousand."""

_Ranges = list[tuple[int, int]]
_MAX_CODE_POINT = 0x10FFFF
_ANY = "(?s:.)"
_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_CLASSES: dict[str, _Ranges] = {
    "d": [(48, 57)],
    "w": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "s": sorted([(0x2000, 0x200A), *((ord(space), ord(space)) for space in _SPACES)]),
}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13}


class UnenforceableError(Exception):
    """A pattern looks around, refers back, or means different things in different dialects."""


@dataclass(frozen=True, slots=True)
class _Group:
    branches: list[list["str | _Group"]]
    """Each item is an anchor, a finished expression or a group that is not repeated."""


@cache
def whole_match(pattern: str) -> str:
    """Returns an expression that matches the whole of each text in which `pattern` is found."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise UnenforceableError
    flag = "(?i)" if pattern.startswith("(?i)") else ""
    parser = _Parser(pattern.removeprefix(flag))
    try:
        group = parser.group()
        if parser.take(r"\)"):
            raise ValueError("unopened group")
    except ValueError as error:
        try:
            re.compile(pattern)
        except re.error:
            raise unusable(f"a pattern is not valid: {error}") from error
        raise UnenforceableError from error
    expression = _spelled(group, at_start=True, at_end=True)
    return f"(?i:{expression})" if flag else expression


def _spelled(item: str | _Group, at_start: bool = False, at_end: bool = False) -> str:
    if isinstance(item, _Group):
        alternatives = "|".join(_branch(branch, at_start, at_end) for branch in item.branches)
        return f"(?:{alternatives})"
    if item in ("^", "$"):
        raise UnenforceableError
    before = f"{_ANY}*" if at_start else ""
    after = f"{_ANY}*" if at_end else ""
    return before + item + after


def _branch(items: list[str | _Group], at_start: bool, at_end: bool) -> str:
    if at_start and items[:1] == ["^"]:
        items = items[1:]
        at_start = False
    if at_end and items[-1:] == ["$"]:
        items = items[:-1]
        at_end = False
    items = items or [""]
    last = len(items) - 1
    return "".join(
        _spelled(item, at_start and index == 0, at_end and index == last)
        for index, item in enumerate(items)
    )


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._offset = 0

    def take(self, expression: str) -> re.Match[str] | None:
        if found := _compiled(expression).match(self._text, self._offset):
            self._offset = found.end()
        return found

    def group(self) -> _Group:
        branches: list[list[str | _Group]] = [[]]
        while not self.take(r"(?=\))|\Z"):
            if self.take(r"\|"):
                branches.append([])
                continue
            item = self._atom()
            if times := self.take(r"([*+?]|\{\d+(,\d*)?\})\??"):
                item = f"(?:{_spelled(item)}){times[1]}"
            branches[-1].append(item)
        return _Group(branches)

    def _atom(self) -> str | _Group:
        if self.take(r"\^|\\A"):
            return "^"
        if self.take(r"\$|\\[zZ]"):
            return "$"
        if self.take(r"\((\?:|\?P?<[\w$]+>|(?!\?))"):
            group = self.group()
            if not self.take(r"\)"):
                raise ValueError("unclosed group")
            return group
        if self.take(r"[(*+?]|\{\d*,\d+\}|\{\d+,?\}|\\b|\[\]|\[\^\]\]"):
            raise UnenforceableError
        if self.take(r"\."):
            return r"[^\n\r\u2028\u2029]"
        if opening := self.take(r"\[\^?"):
            members = self._members()
            return f"{opening[0]}{members}]" if members else _ANY
        member = self._member()
        return f"[{member}]" if isinstance(member, str) else _character(member)

    def _members(self) -> str:
        members = []
        while not self.take(r"\]"):
            if self.take(r"\[:\^?\w+:\]"):
                raise UnenforceableError
            first = self._member()
            if isinstance(first, str):
                members.append(first)
            elif not self.take(r"-(?!\]|\\[dwsDWSpP])"):
                members.append(_character(first))
            else:
                last = self._member()
                if not isinstance(last, int) or last < first:
                    raise ValueError("a range is out of order")
                members.append(f"{_character(first)}-{_character(last)}")
        return "".join(members)

    def _member(self) -> int | str:
        """Returns a character's code, or the members of a class such as `\\d`."""
        if found := self.take(r"\\([dwsDWS])"):
            ranges = _CLASSES[found[1].lower()]
            if found[1].isupper():
                ranges = _complement(ranges)
            return "".join(f"{_character(low)}-{_character(high)}" for low, high in ranges)
        if found := self.take(r"\\[pP](\{[\w=]+\}|[LMNPSZC])"):
            return found[0]
        if found := self.take(r"(?i)\\u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})"):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self.take(r"\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|[ux]\{[\da-fA-F]{1,6}\})"):
            return int(found[1][1:].strip("{}"), 16)
        if found := self.take(r"\\c([a-zA-Z])"):
            return ord(found[1]) % 32
        if found := self.take(r"\\([tnvfrb]|0(?!\d))"):
            return (_CONTROLS | {"b": 8, "0": 0})[found[1]]
        if self.take(r"\\[a-zA-Z\d]"):
            raise UnenforceableError
        if found := self.take(r"\\.|[^\\]"):
            return ord(found[0][-1])
        raise ValueError("it ends inside a class or an escape")


@cache
def _compiled(expression: str) -> re.Pattern[str]:
    return re.compile(expression, re.S | re.A)


def _complement(ranges: _Ranges) -> _Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), _MAX_CODE_POINT]
    return [(low, high) for low, high in zip(starts, ends, strict=True) if low <= high]


def _character(code: int) -> str:
    if code > _MAX_CODE_POINT or 0xD800 <= code <= 0xDFFF:
        raise UnenforceableError
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\U{code:08x}"
