"""Makes a prompt of texts and the images between them."""

from typing import NamedTuple

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary, TooManyTokensError
from spectune.runtime.backends.llama.vision.picture import Picture
from spectune.runtime.backends.llama.vision.projector import Placed, Projector
from spectune.runtime.errors import RequestError
from spectune.runtime.images import Tile, is_cell
from spectune.runtime.sandbox.cancellation import checked
from spectune.tuner.chat.image_sources import ImageSources
from spectune.tuner.config import Config

MAX_IMAGES = 1000


class ImagePrompts(NamedTuple):
    config: Config
    vocabulary: LlamaVocabulary
    projector: Projector

    def tokenize(
        self, texts: list[str], sources: list[str], limit: int
    ) -> tuple[list[int], list[Tile]]:
        """There is one more text than there are images. `limit` tokens are worth reading."""
        if len(sources) > MAX_IMAGES:
            raise RequestError(f"A prompt may have at most {MAX_IMAGES} images.")
        reader = ImageSources(self.config)
        placed: list[Placed] = []
        count = 0
        for text, source in checked(zip(texts, sources, strict=False)):
            if count > limit:
                raise TooManyTokensError(count * len(sources) // len(placed), limit)
            tokens = self.vocabulary.tokenize(text, add_special=False, limit=limit)
            if self.vocabulary.adds_bos and not placed:
                tokens.insert(0, self.vocabulary.bos)
            picture = Picture(reader.read(source))
            placed.append(Placed(tokens, picture))
            count += len(tokens) + self.projector.least_cells(picture)
        tokens, tiles = self.projector.lay_out(placed)
        tokens += self.vocabulary.tokenize(texts[-1], add_special=False, limit=limit)
        if is_cell(tokens[-1]):
            raise RequestError("The prompt ends in an image: put some text after it.")
        return tokens, tiles
