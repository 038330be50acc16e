"""Arrays and objects as Lark rules. Each value in them is the name of another rule.

Every lexeme is one token of JSON, so that the greedy lexer never has to choose.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from spectune.runtime.structured.grammar.schema.scalars import spelled

_BITS = 64
"""A rule's parameter, which remembers the keys that were written."""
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

    def is_possible(self, alive: Container[str]) -> bool:
        most = self._most(alive)
        return most is None or self.least <= most

    def uses(self) -> list[str]:
        return [*self.prefix, self.item]

    def rules(self, name: str, alive: Container[str], loosened: set[str]) -> list[str]:
        most = self._most(alive)
        if most == 0:
            return [f"{name}: OPEN_ARRAY CLOSE_ARRAY"]
        listed = self.prefix[:most] or [self.item]
        more = None if most is None else most - len(listed)
        rules = [f"{name}: OPEN_ARRAY {name}_0 CLOSE_ARRAY"]
        for at, item in enumerate(listed):
            items = "COMMA " * bool(at) + f"{item} {name}_{at + 1}"
            rules.append(f"{name}_{at}: {items}" + ' | ""' * (at >= self.least))
        rest = _repeated(self.item, max(self.least - len(listed), 0), more)
        return [*rules, f"{name}_{len(listed)}: {rest}"]

    def _most(self, alive: Container[str]) -> int | None:
        end = next((at for at, each in enumerate(self.uses()) if each not in alive), None)
        return min((each for each in (end, self.most) if each is not None), default=None)


@dataclass(frozen=True, slots=True)
class Object:
    required: dict[str, str]
    optional: dict[str, str] = field(default_factory=dict)
    others: list[tuple[str, str]] = field(default_factory=list)
    """For the keys that are not listed: a rule for the key, and one for its value."""
    least: int = 0
    most: int | None = None

    def is_possible(self, alive: Container[str]) -> bool:
        optional, others = self._free(alive)
        is_enough = bool(others) or len(self.required) + len(optional) >= self.least
        fits = self.most is None or self.most >= max(self.least, len(self.required))
        return is_enough and fits and all(each in alive for each in self.required.values())

    def uses(self) -> list[str]:
        pairs = [rule for pair in self.others for rule in pair]
        return [*self.required.values(), *self.optional.values(), *pairs]

    def rules(self, name: str, alive: Container[str], loosened: set[str]) -> list[str]:
        required = [f"{spelled(key)} COLON {value}" for key, value in self.required.items()]
        optional, others = self._free(alive)
        if self.most == len(required) or not (optional or others):
            members = " COMMA ".join(required)
            return [f"{name}: OPEN_OBJECT {members} CLOSE_OBJECT"]
        may_be_empty = not required and not self.least
        start = f"{name}: OPEN_OBJECT {name}_next" + "::0" * bool(required or optional)
        rules = [start + " | OPEN_OBJECT CLOSE_OBJECT" * may_be_empty]
        if others:
            rules.append(f"{name}_other: {' | '.join(others)}")
        if required or optional:
            return rules + self._any_order(name, required, optional, bool(others), loosened)
        more = _repeated(f"{name}_other", max(self.least - 1, 0), self.most and self.most - 1)
        return [*rules, f"{name}_next: {name}_other {more} CLOSE_OBJECT"]

    def _any_order(
        self, name: str, required: list[str], optional: list[str], is_open: bool, loosened: set[str]
    ) -> list[str]:
        """Each key sets its own bit. If there are too many, the required ones are counted off."""
        after, is_wide = f"{name}_after::", len(required) + len(optional) > _BITS
        first = _COUNTER_BITS if is_wide else len(required)
        due = f"[0:{first}]"
        members = [
            f"{member} {after}incr({due}) %if eq({due}, {at})"
            if is_wide
            else f"{member} {after}set_bit({at}) %if bit_clear({at})"
            for at, member in enumerate(required)
        ]
        is_whole = f"eq({due}, {len(required)})" if is_wide else f"is_ones({due})"
        is_whole = is_whole if required else "true"
        free = f"[{first}:{first + len(optional)}]"
        has_room = f"not(is_ones({free}))"
        may_end = is_whole
        if is_open or is_wide:
            has_room = "true" if is_open or first + len(optional) > _BITS else has_room
            has_room = has_room if optional or is_open else "not(true)"
            loosened.update(["maxProperties"] * (self.most is not None))
            loosened.update(["minProperties"] * (self.least > max(len(required), 1)))
        else:
            if self.most is not None and self.most < len(required) + len(optional):
                has_room = f"bit_count_lt({free}, {self.most - len(required)})"
            if self.least > len(required):
                may_end = f"and({is_whole}, bit_count_ge({free}, {self.least - len(required)}))"
        for bit, member in enumerate(optional, first):
            if bit < _BITS:
                members.append(
                    f"{member} {after}set_bit({bit}) %if and(bit_clear({bit}), {has_room})"
                )
            else:
                members.append(f"{member} {after}_")
                loosened.add("properties")
        members += [f"{name}_other {after}_"] * is_open
        may_go_on = f"or(not({is_whole}), {has_room})"
        return [
            f"{name}_next::_: {' | '.join(members)}",
            f"{after}_: CLOSE_OBJECT %if {may_end} | COMMA {name}_next::_ %if {may_go_on}",
        ]

    def _free(self, alive: Container[str]) -> tuple[list[str], list[str]]:
        return (
            [
                f"{spelled(key)} COLON {value}"
                for key, value in self.optional.items()
                if value in alive
            ],
            [
                f"{key} COLON {value}"
                for key, value in self.others
                if key in alive and value in alive
            ],
        )


def _repeated(item: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"(COMMA {item}){{{least},{most or ''}}}"
