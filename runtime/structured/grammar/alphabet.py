"""A vocabulary as bytes, and the way back from bytes to tokens."""

from collections.abc import Callable

from spectune.runtime.structured.grammar.shims import Kind, Model

UNKNOWN_BYTE = 0xFF
"""In `first_bytes`, it stands for a token that a grammar must be asked about."""

_ANCHOR = b"\n"
_CONTROL_BYTES = [*range(0x01, 0x09), *range(0x0E, 0x20)]


class Alphabet:
    """Indexes a vocabulary once, for all grammars."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.pieces, self.kinds = model.pieces()
        self.end_tokens = frozenset(
            token for token, kind in enumerate(self.kinds) if kind is Kind.END
        )
        self.byte_tokens = {
            piece[0]: token
            for token, piece in enumerate(self.pieces)
            if len(piece) == 1 and self.kinds[token] is Kind.TEXT
        }
        self.letters = {byte: token for byte, token in self.byte_tokens.items() if byte}
        """The byte tokens without NUL, at which llama.cpp's grammars take a text to end."""
        self.first_bytes = bytes(
            piece[0] if piece and kind is Kind.TEXT and piece[0] in self.letters else UNKNOWN_BYTE
            for piece, kind in zip(self.pieces, self.kinds, strict=True)
        )
        self.control_bytes = [byte for byte in _CONTROL_BYTES if byte in self.letters]
        """The control characters that have tokens, and that no format uses."""

    def opening(self, text: str) -> tuple[int, ...]:
        """Tokenizes the prompt's end, without the space that some tokenizers put first."""
        tokens = self.model.tokenize(text.encode())
        is_padded = tokens and self.pieces[tokens[0]][:1].isspace() and not text[0].isspace()
        return tuple(tokens[1:] if is_padded else tokens)

    def has_text(self, token: int) -> bool:
        """Says whether the token adds its bytes to an answer."""
        return bool(self.pieces[token]) and self.kinds[token] in (Kind.TEXT, Kind.USER_DEFINED)

    def usual_tokens(self, text: bytes) -> list[int] | None:
        """Returns tokens that spell exactly `text`, though tokenizers add a space or normalise."""
        for anchor in b"", _ANCHOR:
            tokens = self.model.tokenize(anchor + text)
            for start in range(3):
                spelled = b"".join(self.pieces[token] for token in tokens[start:])
                if spelled == text and all(map(self.has_text, tokens[start:])):
                    return tokens[start:]
        return None

    def bits_where(self, test: Callable[[bytes], object]) -> int:
        """Returns a mask with bit `t` set for each token `t` whose bytes pass the test."""
        digits = "".join("1" if test(piece) else "0" for piece in reversed(self.pieces))
        return int(digits, 2)
