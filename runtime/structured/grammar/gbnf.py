"""llama.cpp's GBNF as Lark rules for the same language.

llguidance's own converter makes a lexeme of each rule that it can, and lexemes match greedily: in
`root ::= word "s"`, the word would take the "s" and the text could never end. So only its parser
is used. A grammar without recursion becomes one lexeme, which is exact and fast. In any other,
each character is a lexeme, which is exact.
"""

import graphlib
import re
import sys
from collections.abc import Iterator, Mapping

from llguidance import gbnf_to_lark as syntax

from spectune.runtime.errors import RequestError
from spectune.runtime.structured.grammar.source import Gbnf, check_limit

MAX_GBNF_BYTES = 2**16
"""Compiling takes worse than linear time. llama.cpp's sample grammar of C is under 2 kB."""
MAX_DEPTH = 1200
"""llguidance follows references on the C stack."""
MAX_OPTIONAL = 500
"""Repeated or optional items side by side. Matching them takes quadratic time."""
MAX_REPETITIONS = 2**20
"""An upper bound beyond it is no bound."""
_MAX_NESTING = 8
"""llguidance parses only about 30 levels, so a group that is deeper becomes a rule."""

_CHARACTER = re.compile(r"\\u\{\w+\}|.")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}


class _Parser(syntax.GrammarParser):
    """Spells every character as a regular expression does, so that none needs quoting later."""

    def _parse_sequence(
        self, pos: syntax.Position, is_nested: bool
    ) -> tuple[syntax.SequenceNode, syntax.Position]:
        sequence, pos = super()._parse_sequence(pos, is_nested)
        optional = sum(isinstance(node, syntax.RepetitionNode) for node in sequence.nodes)
        check_limit("The number of repeated items in one sequence", optional, MAX_OPTIONAL)
        # No rule's name starts with a bar, so a line that does goes on with the rule above.
        following = self._skip_space(pos, allow_newlines=True)
        if following.current() == "|":
            return sequence, following
        return sequence, pos

    def _parse_repetition(
        self, pos: syntax.Position, nodes: list[syntax.ASTNode]
    ) -> syntax.Position:
        """Operators may be stacked, as in `"a"{2}?`."""
        while True:
            after = super()._parse_repetition(pos, nodes)
            if after.pos <= pos.pos:
                return pos
            node = nodes[-1]
            if isinstance(node, syntax.RepetitionNode):
                check_limit("The least number of repetitions", node.min_times, MAX_REPETITIONS)
                if node.max_times is not None and node.max_times < node.min_times:
                    raise syntax.GbnfToLarkError(pos, "The bounds are out of order")
                if (node.max_times or 0) > MAX_REPETITIONS:
                    node.max_times = None
            pos = self._skip_space(after, allow_newlines=False)

    def _parse_char_class(self, pos: syntax.Position) -> tuple[syntax.ASTNode, syntax.Position]:
        if pos.peek(2) == "[]" or pos.peek(3) == "[^]":
            raise syntax.GbnfToLarkError(pos, "A class is empty")
        return super()._parse_char_class(pos)

    def _parse_char(self, pos: syntax.Position) -> tuple[str, syntax.Position]:
        if pos.peek(2) == r"\-":
            return _spelled("-"), pos.advance(2)
        _, after = super()._parse_char(pos)
        written = pos.text[pos.pos : after.pos]
        if len(written) > 2:
            code = int(written[2:], 16)
            if code > sys.maxunicode or 0xD800 <= code <= 0xDFFF:
                raise syntax.GbnfToLarkError(pos, f"{written} is not a character")
            return _spelled(chr(code)), after
        if len(written) == 2:
            return _spelled(_ESCAPED.get(written[1], written[1])), after
        if written in '"]^-':
            return written, after
        return _spelled(written), after


def from_gbnf(text: str) -> Gbnf:
    size_bytes = len(text.encode(errors="replace"))
    check_limit("The size of the grammar in bytes", size_bytes, MAX_GBNF_BYTES)
    return Gbnf(text)


def to_lark(text: str) -> str:
    try:
        rules = {name: rule.alternatives for name, rule in _Parser().parse(text).items()}
        return _lark(rules)
    except (syntax.GbnfToLarkError, ValueError, OverflowError) as error:
        raise RequestError(f"The grammar is not valid GBNF: {str(error)[:300]}") from error
    except IndexError as error:
        raise RequestError("The grammar is not valid GBNF: it ends in a backslash.") from error
    except RecursionError as error:
        raise RequestError("The grammar is nested too deeply.") from error


def _lark(rules: Mapping[str, syntax.ASTNode]) -> str:
    check_limit("The depth of the grammar's rules", sum(map(_depth, rules.values())), MAX_DEPTH)
    uses = {name: set(_references(node)) for name, node in rules.items()}
    needed = {"root"}.union(*uses.values())
    if missing := needed - rules.keys():
        raise ValueError(f"it has no rule named {min(missing)}")
    try:
        graphlib.TopologicalSorter(uses).prepare()
        prefix = "LEXEME"
    except graphlib.CycleError:
        prefix = "rule"
    names = {name: f"{prefix}_{number}" for number, name in enumerate(rules)}
    lines = [f"start: {names['root']}"]

    def spell(node: syntax.ASTNode, level: int) -> str:
        children = [spell(child, level + 1) for child in node.children()]
        text = _expression(node, children, names)
        is_too_deep = level > 0 and level % _MAX_NESTING == 0
        if not is_too_deep or not children:
            return text
        group_name = f"{prefix}_0_{len(lines)}"
        lines.append(f"{group_name}: {text}")
        return group_name

    for name, node in rules.items():
        lines.append(f"{names[name]}: {spell(node, 0)}")
    return "\n".join(lines)


def _depth(node: syntax.ASTNode) -> int:
    is_level = isinstance(node, syntax.AlternativeNode | syntax.RepetitionNode)
    return is_level + max(map(_depth, node.children()), default=0)


def _references(node: syntax.ASTNode) -> Iterator[str]:
    if isinstance(node, syntax.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)


def _expression(node: syntax.ASTNode, children: list[str], names: Mapping[str, str]) -> str:
    match node:
        case syntax.RuleRefNode(name):
            return names[name]
        case syntax.LiteralNode(value):
            spelled = _CHARACTER.findall(value)
            characters = [
                _spelled(character) if len(character) == 1 else character for character in spelled
            ]
            return " ".join(f"/{character}/" for character in characters) or '""'
        case syntax.RegexNode("."):
            return "/(?s:.)/"
        case syntax.RegexNode(members):
            return f"/{members}/"
        case syntax.RepetitionNode(_, _, 0):
            return '""'
        case syntax.RepetitionNode(repeated, least, most):
            is_grouped = isinstance(repeated, syntax.AlternativeNode)
            group = children[0] if is_grouped else f"({children[0]})"
            return f"{group}{{{least},{most or ''}}}"
        case syntax.AlternativeNode():
            return f"({' | '.join(children)})"
    return " ".join(children) or '""'


def _spelled(character: str) -> str:
    return f"\\u{{{ord(character):x}}}"
