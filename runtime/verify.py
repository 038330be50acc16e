"""Why the output is the target's own: a draft only decides which rows get computed."""

from spectune.runtime.model import Row
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import Draft


def verify(sequence: Sequence, draft: Draft, rows: list[Row]) -> tuple[int, str]:
    """Samples from the target for as long as the draft foresaw the token before.

    `rows[0]` follows the last true token, and `rows[i + 1]` follows guess `i`. Returns the number
    of guesses accepted and the text released.
    """
    edges = zip(draft.parents, draft.guesses, strict=True)
    children = {(parent, guess.token): node for node, (parent, guess) in enumerate(edges)}
    node, accepted, text = -1, 0, ""
    while True:
        token = rows[node + 1].sample(sequence.sampler, sequence.tokens)
        text += sequence.append(token)
        if (node, token) not in children:
            return accepted, text
        node, accepted = children[node, token], accepted + 1
        if sequence.finish_reason:
            return accepted, text
