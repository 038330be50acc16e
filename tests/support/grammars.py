"""Asks a compiled grammar about whole texts."""

from spectune.runtime.errors import RequestError

END = 2
"""An end token in SmolLM2's vocabulary and in the generated models'."""


def matches(compiler, grammar, text):
    try:
        constraint = compiler.compile(grammar, begun=text)
    except RequestError as error:
        if "does not fit" not in str(error):
            raise
        return False
    return bool(constraint.mask()[END])


def walk(constraint, vocabulary, rng, tokens=150):
    """A random text of the grammar, leaning to short ones. None if it has not ended by then."""
    text = b""
    for _ in range(tokens):
        allowed = constraint.mask().nonzero()[0].tolist()
        closing = [each for each in allowed if each == END or vocabulary.piece(each) in b'"]},']
        if (token := rng.choice(closing if closing and rng.random() < 0.5 else allowed)) == END:
            return text.decode()
        constraint.accept(token)
        text += vocabulary.piece(token)
    return None
