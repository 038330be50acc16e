"""A learned head's file: numpy's .npz, whose checksums show damage, with a header in JSON."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated, Any, Final, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from spectune.runtime.drafters.learned.network import Network, shapes
from spectune.runtime.errors import ConfigError

VERSION: Final = 1

_STATISTICS = ("mean", "spread", "embedding_mean", "sharpness")
UNKNOWN_SOURCE = ""
"""Of a head or a lesson that does not say what it was taught."""


class Origin(BaseModel):
    """Whose hidden states these are."""

    version: Literal[1] = VERSION
    model: str
    fingerprint: str
    taps: tuple[int, ...] = Field(min_length=1)


class Header(Origin):
    taught_tokens: int = Field(ge=0)
    acceptance: list[float]
    """On held-out text, at each position of a draft, given that those before were accepted."""
    sources: tuple[Annotated[str, Field(pattern=r"^\w*$")], ...] = (UNKNOWN_SOURCE,)
    """A name for each body of text that it was taught. None says anything of that text."""


@dataclass(frozen=True, slots=True)
class HeadFile:
    header: Header
    network: Network


def write_head(file: IO[bytes], head: HeadFile) -> None:
    network = head.network
    arrays: dict[str, Any] = {name: each.astype("f2") for name, each in network.parameters.items()}
    arrays |= {name: getattr(network, name) for name in (*_STATISTICS, "vocabulary")}
    write_arrays(file, head.header, arrays)


def read_head(path: Path) -> HeadFile:
    try:
        text, arrays = read_arrays(path)
        header = Header.model_validate_json(text)
        statistics = [arrays.pop(name).astype(np.float32) for name in _STATISTICS]
        vocabulary = arrays.pop("vocabulary").astype(np.int32, casting="safe")
        parameters = {name: each.astype(np.float32) for name, each in arrays.items()}
        network = Network(parameters, *statistics, vocabulary)  # type: ignore[call-arg,arg-type]
        _check(network, len(header.taps))
    except ValidationError as error:
        is_newer = any(each["loc"] == ("version",) for each in error.errors())
        raise _unusable(
            path, "a later spectune wrote it" if is_newer else "its header is wrong"
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise _unusable(path, f"it is damaged, or is no head ({error})") from error
    return HeadFile(header, network)


def write_arrays(file: IO[bytes], header: Origin, arrays: dict[str, Any]) -> None:
    np.savez(file, header=np.frombuffer(header.model_dump_json().encode(), np.uint8), **arrays)


def read_arrays(path: Path) -> tuple[bytes, dict[str, NDArray[Any]]]:
    """The header, and the rest. Whatever is wrong with the contents is a `ValueError`."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise ConfigError(f"Could not read {path}: {error.strerror}.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            # Ours are not compressed, so nothing that is read is larger than the file.
            if any(each.compress_type for each in archive.infolist()):
                raise ValueError("it is compressed")
            arrays = {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
        return arrays.pop("header").tobytes(), arrays
    except Exception as error:  # A zip file's parsers have a dozen kinds between them.
        raise ValueError(str(error) or type(error).__name__) from error


def _check(network: Network, taps: int) -> None:
    state = taps * network.width
    wanted = shapes(state, network.width, len(network.embedding_mean), network.inner)
    wanted |= {"mean": (state,), "spread": (state,), "sharpness": ()}
    arrays = network.parameters | {name: getattr(network, name) for name in _STATISTICS}
    if {name: each.shape for name, each in arrays.items() if name != "embedding_mean"} != wanted:
        raise ValueError("an array has the wrong shape")
    if not all(np.isfinite(each).all() for each in arrays.values()) or network.spread.min() <= 0:
        raise ValueError("a number is out of range")
    tokens = network.vocabulary
    if tokens.ndim != 1 or not len(tokens) or (np.diff(tokens, prepend=-1) <= 0).any():
        raise ValueError("its vocabulary is out of order")


def _unusable(path: Path, reason: str) -> ConfigError:
    return ConfigError(f"Cannot use the head {path}: {reason}. `spectune head train` makes one.")
