"""Log probabilities of a prompt's own tokens, taken from its prefill a few rows at a time."""

from collections.abc import Mapping

from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.model import Context, Feed, Logprob, Row
from spectune.runtime.sampling.sequence import Sequence


def feeds(target: Context, chunks: Mapping[Sequence, Feed], decoding: int) -> dict[Sequence, Feed]:
    """The chunks that are scored, each cut to its share of the rows that the batch has left."""
    scored = {sequence: feed for sequence, feed in chunks.items() if sequence.is_scoring}
    others = decoding + len(chunks) - len(scored)
    rows = min(MAX_DRAFT_TOKENS + 1, target.batch_size) - others
    share = min(target.max_rows, rows // max(1, len(scored)))
    for sequence, feed in scored.items():
        known = sequence.scored - len(target.cached[feed.slot])  # If its cache was dropped.
        tokens = feed.tokens[: known + share]
        scored[sequence] = Feed(feed.slot, tokens, max(0, len(tokens) - known))
    return scored


def score(sequence: Sequence, rows: list[Row]) -> tuple[Logprob, ...]:
    """Leaves out a row that follows the prompt's last token."""
    request, start = sequence.request, sequence.scored + 1
    pairs = zip(rows, request.prompt[start : start + len(rows)], strict=False)
    logprobs = tuple(row.logprob(token, request.logprobs or 0) for row, token in pairs)
    sequence.scored += len(logprobs)
    return logprobs
