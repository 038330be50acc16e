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
"""This is the source of a head or a training example that does not name its text."""


class Origin(BaseModel):
    """Names the model, and the layers of it, that the hidden states come from."""

    version: Literal[1] = VERSION
    model: str
    fingerprint: str
    taps: tuple[int, ...] = Field(min_length=1)


class Header(Origin):
    taught_tokens: int = Field(ge=0)
    acceptance: list[float]
    """The rate on held-out text at each position of a draft, if those before were accepted."""
    sources: tuple[Annotated[str, Field(pattern=r"^\w*$")], ...] = (UNKNOWN_SOURCE,)
    """A name for each body of text that it was taught. None says anything of that text."""
    members: int = Field(default=1, ge=1)
    """How many narrow networks this one is the mean of."""


@dataclass(frozen=True, slots=True)
class HeadFile:
    header: Header
    network: Network


def write_head(file: IO[bytes], head: HeadFile) -> None:
    network = head.network
    arrays: dict[str, Any] = {
        name: weights.astype(np.float16) for name, weights in network.parameters.items()
    }
    arrays |= {name: getattr(network, name) for name in (*_STATISTICS, "vocabulary")}
    write_arrays(file, head.header, arrays)


def read_head(path: Path) -> HeadFile:
    try:
        header_json, arrays = read_arrays(path)
        header = Header.model_validate_json(header_json)
        network = _network_from(arrays)
        _check(network, header)
    except ValidationError as error:
        is_newer = any(problem["loc"] == ("version",) for problem in error.errors())
        reason = "a later spectune wrote it" if is_newer else "its header is wrong"
        raise _unusable(path, reason) from error
    except (ValueError, KeyError, TypeError) as error:
        raise _unusable(path, f"it is damaged, or is no head ({error})") from error
    return HeadFile(header, network)


def write_arrays(file: IO[bytes], header: Origin, arrays: dict[str, Any]) -> None:
    header_json = header.model_dump_json().encode()
    np.savez(file, header=np.frombuffer(header_json, np.uint8), **arrays)


def read_arrays(path: Path) -> tuple[bytes, dict[str, NDArray[Any]]]:
    """Returns the header's JSON and the other arrays. Any damage raises a `ValueError`."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise ConfigError(f"Could not read {path}: {error.strerror}.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            # Ours are not compressed, so nothing that is read is larger than the file.
            if any(member.compress_type for member in archive.infolist()):
                raise ValueError("it is compressed")
            arrays = {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
        return arrays.pop("header").tobytes(), arrays
    except Exception as error:  # A zip file's parsers have a dozen kinds between them.
        raise ValueError(str(error) or type(error).__name__) from error


def _network_from(arrays: dict[str, NDArray[Any]]) -> Network:
    """Pops the statistics and the vocabulary, and takes all that is left for the parameters."""
    statistics = {name: arrays.pop(name).astype(np.float32) for name in _STATISTICS}
    vocabulary = arrays.pop("vocabulary").astype(np.int32, casting="safe")
    return Network(
        parameters={name: weights.astype(np.float32) for name, weights in arrays.items()},
        mean=statistics["mean"],
        spread=statistics["spread"],
        embedding_mean=statistics["embedding_mean"],
        sharpness=statistics["sharpness"],
        vocabulary=vocabulary,
    )


def _check(network: Network, header: Header) -> None:
    state_width = len(header.taps) * network.width
    wanted_shapes = shapes(
        state=state_width,
        width=network.width,
        embedding=len(network.embedding_mean),
        inner=network.inner,
    )
    wanted_shapes |= {"mean": (state_width,), "spread": (state_width,), "sharpness": ()}
    arrays = network.parameters | {name: getattr(network, name) for name in _STATISTICS}
    found_shapes = {name: array.shape for name, array in arrays.items() if name != "embedding_mean"}
    if found_shapes != wanted_shapes or network.inner % header.members:
        raise ValueError("an array has the wrong shape")
    is_finite = all(np.isfinite(array).all() for array in arrays.values())
    if not is_finite or network.spread.min() <= 0:
        raise ValueError("a number is out of range")
    tokens = network.vocabulary
    if tokens.ndim != 1 or not len(tokens) or (np.diff(tokens, prepend=-1) <= 0).any():
        raise ValueError("its vocabulary is out of order")


def _unusable(path: Path, reason: str) -> ConfigError:
    return ConfigError(f"Cannot use the head {path}: {reason}. `spectune head train` makes one.")
