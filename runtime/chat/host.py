"""The program that analyses a model's chat template, and forks a process for each conversation.

That process renders the prompt, and then parses the answers. A grammar gets another.
"""

import pickle
from collections.abc import Callable
from typing import Any

from spectune.runtime.chat.follower import Alphabet, Follower
from spectune.runtime.chat.rendering import Renderer
from spectune.runtime.chat.shims import LlamaError, Model, Templates
from spectune.runtime.chat.values import Description, Setup
from spectune.runtime.grammar.source import TokenGrammar
from spectune.runtime.processes.child import Step, host


class _Chats:
    _alphabet: Alphabet
    _templates: Templates

    def prepare(self, setup: Setup) -> Description:
        model = Model(setup)
        self._alphabet = Alphabet(model)
        try:
            self._templates = Templates(model, setup.source)
        except LlamaError as error:
            return Description(fault=str(error))
        can_think = setup.is_jinja and self._templates.can_think()
        return Description(**self._templates.describe(), can_think=can_think)

    def start(self, job: bytes | TokenGrammar, ask: Callable[[Any], Any]) -> tuple[object, Step]:
        """A `Chat` comes pickled, because its size sets its limits."""
        if isinstance(job, TokenGrammar):
            follower = Follower(self._alphabet, job)
            return follower.fits, follower.step
        rendering, session = Renderer(self._templates, self._alphabet).render(pickle.loads(job))

        def parse(question: tuple[bytes, bytes, bool]) -> object:
            try:
                return session.parse(*question)
            except LlamaError as error:  # Other answers to the same prompt may yet parse.
                return str(error)

        return rendering, parse


if __name__ == "__main__":
    host(_Chats())
