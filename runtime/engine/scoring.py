"""Log probabilities of a prompt's own tokens, taken from its prefill a few rows at a time."""

from collections.abc import Mapping

from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.model import Context, Feed, Logprob, Row
from spectune.runtime.sampling.sequence import Sequence


def scored_feeds(
    target: Context, chunks: Mapping[Sequence, Feed], decoding_rows: int
) -> dict[Sequence, Feed]:
    """Returns the chunks that are scored, each cut to its share of the batch's free rows."""
    scored = {sequence: feed for sequence, feed in chunks.items() if sequence.is_scoring}
    used_rows = decoding_rows + len(chunks) - len(scored)
    free_rows = min(MAX_DRAFT_TOKENS + 1, target.batch_size) - used_rows
    rows_each = min(target.max_rows, free_rows // max(1, len(scored)))
    feeds = {}
    for sequence, feed in scored.items():
        # If its cache was dropped, it prefills some tokens again that have their scores.
        done_tokens = sequence.scored - len(target.cached[feed.slot])
        tokens = feed.tokens[: done_tokens + rows_each]
        feeds[sequence] = Feed(feed.slot, tokens, rows=max(0, len(tokens) - done_tokens))
    return feeds


def score(sequence: Sequence, rows: list[Row]) -> tuple[Logprob, ...]:
    """Scores the prompt's next tokens. A row that follows its last token is left over."""
    request = sequence.request
    start = sequence.scored + 1
    tokens = request.prompt[start : start + len(rows)]
    alternatives = request.logprobs or 0
    logprobs = [row.logprob(token, alternatives) for row, token in zip(rows, tokens, strict=False)]
    sequence.scored += len(logprobs)
    return tuple(logprobs)
