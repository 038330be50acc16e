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

_QUESTION_TOKENS = 56
_ANSWER_TOKENS = 160
_ANSWER_TEMPERATURE = 0.5
_OPENING_TOKENS = 5
_MOST_REPEATS = 2
"""An answer that opens as so many have before is cut short. It is a stock reply, as a rule."""
_MARK = "\ue000"


class Questions:
    def __init__(self, composer: Composer, random: np.random.Generator) -> None:
        self._composer = composer
        self._random = random
        self._vocabulary = composer.vocabulary
        marked_prompt = composer.text(Conversation([{"role": "user", "content": _MARK}]))
        self._template_prefix = marked_prompt.partition(_MARK)[0]
        self._openers = files(__package__).joinpath("openers.txt").read_text().splitlines()
        self._topics = self._long_words() or ["it"]
        self._opening_counts = Counter[tuple[int, ...]]()
        self.slot_tokens = len(composer.template.tokenize(marked_prompt)) + SLOT_TOKENS

    def script(self) -> Script:
        question = yield from self._write_question()
        prompt = self._composer.prompt([{"role": "user", "content": question}])
        prompt = prompt[: self.slot_tokens - _OPENING_TOKENS]
        opening = yield from self._write(prompt, _OPENING_TOKENS, _ANSWER_TEMPERATURE)
        self._opening_counts[tuple(opening)] += 1
        is_stock_reply = self._opening_counts[tuple(opening)] > _MOST_REPEATS
        if len(opening) == _OPENING_TOKENS and not is_stock_reply:
            yield from self._write(prompt + opening, _ANSWER_TOKENS, _ANSWER_TEMPERATURE)

    def _long_words(self) -> list[str]:
        """Returns the words of five letters or more that are single tokens."""
        pieces = map(self._vocabulary.piece, range(self._vocabulary.size))
        return [piece[1:].decode() for piece in pieces if re.fullmatch(rb" [A-Za-z]{5,}", piece)]

    def _write_question(self) -> Generator[list[int], TargetOutput, str]:
        topic = self._topics[self._random.integers(len(self._topics))]
        pattern = self._openers[self._random.integers(len(self._openers))]
        opener = pattern.replace("{}", topic)
        prompt = self._composer.template.tokenize(self._template_prefix + opener)
        rest_tokens = yield from self._write(prompt, _QUESTION_TOKENS, temperature=1.0)
        rest = b"".join(map(self._vocabulary.piece, rest_tokens))
        return opener + rest.decode(errors="ignore")

    def _write(
        self, text: list[int], max_tokens: int, temperature: float
    ) -> Generator[list[int], TargetOutput, list[int]]:
        written: list[int] = []
        while len(written) < min(max_tokens, self.slot_tokens - len(text)):
            output = yield text + written
            weights = output.shares.astype(float) ** (1 / temperature)
            token = int(self._random.choice(output.choices, p=weights / weights.sum()))
            if self._vocabulary.is_end(token):
                break
            written.append(token)
        return written
