"""Why the output is the target's own: a draft only decides which rows get computed."""

from dataclasses import dataclass, field

from spectune.runtime.draft import Draft
from spectune.runtime.errors import RequestError
from spectune.runtime.model import Logprob, Row
from spectune.runtime.sampling.sequence import Sequence


@dataclass(slots=True)
class Verdict:
    path: list[int] = field(default_factory=list)
    """The nodes that were accepted."""
    logprobs: list[Logprob] = field(default_factory=list)
    error: str | None = None


def verify(sequence: Sequence, draft: Draft, rows: list[Row]) -> Verdict:
    """Samples from the target, and stops after the first token that the draft lacks.

    `rows[0]` follows the last true token, and `rows[i + 1]` follows node `i`. With the draft
    "the cat sat", and a target that samples "the", "cat" and "ran" from the first three rows, two
    nodes are accepted and the sequence gains three tokens.
    """
    children = {
        (parent, draft.nodes[node].token): node for node, parent in enumerate(draft.parents)
    }
    alternatives = sequence.request.logprobs
    verdict = Verdict()
    node = -1
    if rows and not sequence.tokens_left:
        sequence.finish_reason = "length"
    try:
        while rows and not sequence.finish_reason:
            row = rows[node + 1]
            token = row.sample(sequence.sampler, sequence.cache_tokens)
            if alternatives is not None:
                verdict.logprobs.append(row.logprob(token, alternatives))
            sequence.append(token)
            if (node, token) not in children:
                break
            node = children[node, token]
            verdict.path.append(node)
    except RequestError as error:
        verdict.error = str(error)
    return verdict
