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
    """Samples from the target for as long as the draft holds the token before.

    `rows[0]` follows the last true token, and `rows[i + 1]` follows node `i`.
    """
    edges = zip(draft.parents, draft.nodes, strict=True)
    children = {(parent, each.token): node for node, (parent, each) in enumerate(edges)}
    node, verdict, alternatives = -1, Verdict(), sequence.request.logprobs
    try:
        while rows and not sequence.finish_reason:
            token = rows[node + 1].sample(sequence.sampler, sequence.tokens)
            if alternatives is not None:
                verdict.logprobs.append(rows[node + 1].logprob(token, alternatives))
            sequence.append(token)
            if (node, token) not in children:
                break
            node = children[node, token]
            verdict.path.append(node)
    except RequestError as error:
        verdict.error = str(error)
    return verdict
