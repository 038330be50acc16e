"""Arrays and objects as Lark rules. Each value in them is the name of another rule.

Every lexeme is one token of JSON, so that the greedy lexer never has to choose.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from spectune.runtime.structured.grammar.schema.scalars import spelled

_BITS = 64
"""The width of a rule's parameter, which remembers the keys that were written."""
_COUNTER_BITS = 16

FIXED_PUNCTUATION = r"""
OPEN_ARRAY: "["
CLOSE_ARRAY: "]"
OPEN_OBJECT: "{"
CLOSE_OBJECT: "}"
COMMA: ", "
COLON: ": "
"""
"""It is forced, and so drafted for free."""
FREE_PUNCTUATION = r"""
SPACE: " " | /\n{1,2}[ \t]{0,20}/
OPEN_ARRAY: "[" SPACE?
CLOSE_ARRAY: SPACE? "]"
OPEN_OBJECT: "{" SPACE?
CLOSE_OBJECT: SPACE? "}"
COMMA: "," SPACE?
COLON: ":" SPACE?
"""
"""For a tool call, which a model spaces as it was trained to. It cannot pad one for ever."""


@dataclass(frozen=True, slots=True)
class Array:
    prefix: list[str]
    item: str
    least: int
    most: int | None

    def is_possible(self, satisfiable: Container[str]) -> bool:
        most = self._max_length(satisfiable)
        return most is None or self.least <= most

    def uses(self) -> list[str]:
        return [*self.prefix, self.item]

    def rules(self, name: str, satisfiable: Container[str], loosened: set[str]) -> list[str]:
        most = self._max_length(satisfiable)
        if most == 0:
            return [f"{name}: OPEN_ARRAY CLOSE_ARRAY"]
        listed = self.prefix[:most] or [self.item]
        more = None if most is None else most - len(listed)
        rules = [f"{name}: OPEN_ARRAY {name}_0 CLOSE_ARRAY"]
        for index, item in enumerate(listed):
            comma = "COMMA " if index else ""
            rule = f"{name}_{index}: {comma}{item} {name}_{index + 1}"
            if index >= self.least:
                rule += ' | ""'
            rules.append(rule)
        rest = _repeated(self.item, max(self.least - len(listed), 0), more)
        return [*rules, f"{name}_{len(listed)}: {rest}"]

    def _max_length(self, satisfiable: Container[str]) -> int | None:
        """An array must end before the first item that no text matches."""
        for index, rule in enumerate(self.uses()):
            if rule not in satisfiable:
                return index if self.most is None else min(index, self.most)
        return self.most


@dataclass(frozen=True, slots=True)
class Object:
    required: dict[str, str]
    optional: dict[str, str] = field(default_factory=dict)
    others: list[tuple[str, str]] = field(default_factory=list)
    """For the keys that are not listed: a rule for the key, and one for its value."""
    least: int = 0
    most: int | None = None

    def is_possible(self, satisfiable: Container[str]) -> bool:
        optional, others = self._optional_members(satisfiable)
        is_enough = bool(others) or len(self.required) + len(optional) >= self.least
        fits = self.most is None or self.most >= max(self.least, len(self.required))
        return is_enough and fits and all(rule in satisfiable for rule in self.required.values())

    def uses(self) -> list[str]:
        pairs = [rule for pair in self.others for rule in pair]
        return [*self.required.values(), *self.optional.values(), *pairs]

    def rules(self, name: str, satisfiable: Container[str], loosened: set[str]) -> list[str]:
        required = [f"{spelled(key)} COLON {value}" for key, value in self.required.items()]
        optional, others = self._optional_members(satisfiable)
        if self.most == len(required) or not (optional or others):
            members = " COMMA ".join(required)
            return [f"{name}: OPEN_OBJECT {members} CLOSE_OBJECT"]
        start = f"{name}: OPEN_OBJECT {name}_next"
        if required or optional:
            start += "::0"
        if not required and not self.least:
            start += " | OPEN_OBJECT CLOSE_OBJECT"
        rules = [start]
        if others:
            rules.append(f"{name}_other: {' | '.join(others)}")
        if required or optional:
            return rules + self._any_order(
                name, required, optional, is_open=bool(others), loosened=loosened
            )
        most_after_first = self.most - 1 if self.most else self.most
        more = _repeated(f"{name}_other", max(self.least - 1, 0), most_after_first)
        return [*rules, f"{name}_next: {name}_other {more} CLOSE_OBJECT"]

    def _any_order(
        self, name: str, required: list[str], optional: list[str], is_open: bool, loosened: set[str]
    ) -> list[str]:
        """Returns rules that take the members in any order.

        Each key sets its own bit of the rules' parameter. If there are too many keys for that, the
        required ones are counted off instead. An open object may also have keys that aren't listed.
        """
        after = f"{name}_after::"
        is_wide = len(required) + len(optional) > _BITS
        first_optional_bit = _COUNTER_BITS if is_wide else len(required)
        end_bit = first_optional_bit + len(optional)
        required_bits = f"[0:{first_optional_bit}]"
        optional_bits = f"[{first_optional_bit}:{end_bit}]"

        if not required:
            has_required = "true"
        elif is_wide:
            has_required = f"eq({required_bits}, {len(required)})"
        else:
            has_required = f"is_ones({required_bits})"

        has_room = f"not(is_ones({optional_bits}))"
        may_end = has_required
        if is_open or is_wide:
            if is_open or end_bit > _BITS:
                has_room = "true"
            elif not optional:
                has_room = "not(true)"
            if self.most is not None:
                loosened.add("maxProperties")
            if self.least > max(len(required), 1):
                loosened.add("minProperties")
        else:
            if self.most is not None and self.most < len(required) + len(optional):
                has_room = f"bit_count_lt({optional_bits}, {self.most - len(required)})"
            if self.least > len(required):
                has_enough = f"bit_count_ge({optional_bits}, {self.least - len(required)})"
                may_end = f"and({has_required}, {has_enough})"

        members = []
        for index, member in enumerate(required):
            if is_wide:
                step = f"incr({required_bits}) %if eq({required_bits}, {index})"
            else:
                step = f"set_bit({index}) %if bit_clear({index})"
            members.append(f"{member} {after}{step}")
        for bit, member in enumerate(optional, first_optional_bit):
            if bit < _BITS:
                step = f"set_bit({bit}) %if and(bit_clear({bit}), {has_room})"
            else:
                step = "_"
                loosened.add("properties")
            members.append(f"{member} {after}{step}")
        if is_open:
            members.append(f"{name}_other {after}_")

        may_go_on = f"or(not({has_required}), {has_room})"
        return [
            f"{name}_next::_: {' | '.join(members)}",
            f"{after}_: CLOSE_OBJECT %if {may_end} | COMMA {name}_next::_ %if {may_go_on}",
        ]

    def _optional_members(self, satisfiable: Container[str]) -> tuple[list[str], list[str]]:
        """Returns the optional members that some text matches: those listed, and the others."""
        optional = [
            f"{spelled(key)} COLON {value}"
            for key, value in self.optional.items()
            if value in satisfiable
        ]
        others = [
            f"{key} COLON {value}"
            for key, value in self.others
            if key in satisfiable and value in satisfiable
        ]
        return optional, others


def _repeated(item: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"(COMMA {item}){{{least},{most or ''}}}"
