"""The program that analyses a model's chat template, and forks a process for each conversation.

That process renders the prompt, and then parses the answers.
"""

import pickle

from spectune.runtime.sandbox.child import Step, run_fork_server
from spectune.runtime.structured.chat.outlines import CallStyle
from spectune.runtime.structured.chat.rendering import Renderer, call_style
from spectune.runtime.structured.chat.shims import Templates
from spectune.runtime.structured.chat.values import Description, Setup
from spectune.runtime.structured.grammar.alphabet import Alphabet
from spectune.runtime.structured.grammar.shims import LlamaError, Model


class _Chats:
    _renderer: Renderer

    def prepare(self, setup: Setup) -> Description:
        model = Model(setup.model)
        alphabet = Alphabet(model)
        try:
            templates = Templates(model, setup.source)
        except LlamaError as error:
            return Description(fault=str(error))
        style = call_style(templates, alphabet) if setup.is_jinja else CallStyle.OTHER
        self._renderer = Renderer(templates, alphabet, style)
        can_think = setup.is_jinja and templates.can_think()
        return Description(**templates.describe(), can_think=can_think)

    def start(self, job: bytes) -> tuple[object, Step]:
        """A `Chat` comes pickled, because its size sets its limits."""
        rendering, session = self._renderer.render(pickle.loads(job))

        def parse(question: tuple[bytes, bytes, bool]) -> object:
            text, tokens, is_partial = question
            try:
                return session.parse(text, tokens, is_partial)
            except LlamaError as error:  # Other answers to the same prompt may yet parse.
                return str(error)

        return rendering, parse


if __name__ == "__main__":
    run_fork_server(_Chats())
