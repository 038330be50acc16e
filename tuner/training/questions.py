"""The target's own conversations: it finishes a question from its first words, then answers it."""

import re
from collections import Counter
from collections.abc import Generator
from importlib.resources import files

import numpy as np

from spectune.tuner.chat.composer import Composer
from spectune.tuner.chat.conversation import Conversation
from spectune.tuner.training.collector import SLOT_TOKENS, Script
from spectune.tuner.training.examples import TargetOutput

_QUESTION_TOKENS, _ANSWER_TOKENS = 56, 160
_ANSWER_TEMPERATURE = 0.5
_OPENING_TOKENS, _MOST_REPEATS = 5, 2
"""An answer that opens as so many have before is cut short. It is a stock reply, as a rule."""
_MARK = "\ue000"


class Questions:
    def __init__(self, composer: Composer, random: np.random.Generator) -> None:
        self._composer, self._random = composer, random
        self._vocabulary = vocabulary = composer.vocabulary
        text = composer.text(Conversation([{"role": "user", "content": _MARK}]))
        self._before = text.partition(_MARK)[0]
        self._openers = files(__package__).joinpath("openers.txt").read_text().splitlines()
        pieces = map(vocabulary.piece, range(vocabulary.size))
        words = [each[1:].decode() for each in pieces if re.fullmatch(rb" [A-Za-z]{5,}", each)]
        self._topics = words or ["it"]
        self._openings = Counter[tuple[int, ...]]()
        self.slot_tokens = len(composer.template.tokenize(text)) + SLOT_TOKENS

    def script(self) -> Script:
        topic = self._topics[self._random.integers(len(self._topics))]
        opener = self._openers[self._random.integers(len(self._openers))].replace("{}", topic)
        text = self._composer.template.tokenize(self._before + opener)
        rest = yield from self._write(text, _QUESTION_TOKENS, 1.0)
        question = opener + b"".join(map(self._vocabulary.piece, rest)).decode(errors="ignore")
        text = self._composer.prompt([{"role": "user", "content": question}])
        text = text[: self.slot_tokens - _OPENING_TOKENS]
        opening = yield from self._write(text, _OPENING_TOKENS, _ANSWER_TEMPERATURE)
        self._openings[tuple(opening)] += 1
        if len(opening) == _OPENING_TOKENS and self._openings[tuple(opening)] <= _MOST_REPEATS:
            yield from self._write(text + opening, _ANSWER_TOKENS, _ANSWER_TEMPERATURE)

    def _write(
        self, text: list[int], limit: int, temperature: float
    ) -> Generator[list[int], TargetOutput, list[int]]:
        written: list[int] = []
        while len(written) < min(limit, self.slot_tokens - len(text)):
            output = yield text + written
            weights = output.shares.astype(float) ** (1 / temperature)
            token = int(self._random.choice(output.choices, p=weights / weights.sum()))
            if self._vocabulary.is_end(token):
                break
            written.append(token)
        return written
