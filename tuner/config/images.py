"""The projector that lets a model read images, and where a request's images may come from."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from spectune.tuner.config.fields import Also, Section, UserPath, split_commas


def _unless_default(value: object) -> object:
    return None if value in (-1, "-1") else value


ImageTokens = Annotated[
    Annotated[int, Field(ge=1, le=2**16)] | None, BeforeValidator(_unless_default)
]
HostName = Annotated[str, Field(pattern=r"^(\*|[\w.-]+|[0-9a-fA-F:]+)$"), AfterValidator(str.lower)]


class ImageConfig(Section):
    mmproj: Annotated[UserPath | None, Also("-mm")] = None
    """The GGUF file of the target's projector, with which it reads images."""
    mmproj_auto: bool = True
    """With -hf, fetch and use the repository's projector."""
    mmproj_offload: bool = True
    """Run the projector on a GPU, if the target uses one."""
    image_min_tokens: ImageTokens = None
    """Scale a smaller image up to so many tokens, if the model takes images of any size."""
    image_max_tokens: ImageTokens = None
    """Scale a larger one down to so many. By default, both are as the projector says."""
    media_path: UserPath | None = None
    """A folder whose images a request may name, as file://NAME. By default, no file is read."""
    media_hosts: Annotated[tuple[HostName, ...], BeforeValidator(split_commas)] = ()
    """Hosts whose images a request may name by address, or *. By default, none is fetched."""
