"""Puts a failed fetch in plain words. One that no retry can mend is a `ConfigError`."""

import errno
from collections.abc import Iterator

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from spectune.runtime.errors import ConfigError, SpectuneError

_REFUSALS = (401, 403)
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
_MAX_REASON_CHARACTERS = 400


def explained(error: Exception, repo: str, token: str | None) -> SpectuneError:
    """The hub's client hides a refusal behind "check your connection", so its causes are read."""
    for cause in _causes(error):
        if isinstance(cause, HfHubHTTPError) and _is_refusal(cause):
            return ConfigError(_refusal(cause, repo, token or huggingface_hub.get_token()))
        if isinstance(cause, OSError) and cause.errno in _LASTING:
            return ConfigError(f"Could not keep {repo}: {cause}. Name another --cache-dir.")
    return SpectuneError(f"Could not fetch {repo}: {_one_line(str(error)) or type(error).__name__}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _is_refusal(error: HfHubHTTPError) -> bool:
    return isinstance(error, RepositoryNotFoundError) or error.response.status_code in _REFUSALS


def _refusal(error: HfHubHTTPError, repo: str, token: str | None) -> str:
    advice = "Check the name; if it is gated or private, set HF_TOKEN."
    if token:
        advice = "Check the name and the token, and accept any licence on the model's page."
    reason = error.server_message or ""
    if token:
        reason = reason.replace(token, "the token")
    said = f" It says: {_one_line(reason)}" if reason else ""
    return f"Hugging Face has no repository {repo} that you may read. {advice}{said}"


def _one_line(text: str) -> str:
    return " ".join(text.split())[:_MAX_REASON_CHARACTERS]
