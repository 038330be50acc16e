"""A picture as a client sent it. It stays compressed until the encoder needs its pixels."""

import hashlib
import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from spectune.runtime.errors import RequestError

MAX_PIXELS = 2**25
"""An 8K screen has a little fewer."""
MAX_ASPECT = 200

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_SIDEWAYS = (5, 6, 7, 8)
"""With these orientations in its EXIF, a photo's width is stored as its height."""
_TOO_LARGE = f"An image has over {MAX_PIXELS} pixels. Scale it down."

_checking = threading.Lock()
"""One at a time, since a small file can unpack into hundreds of megabytes."""

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our limit is lower.


class Picture:
    def __init__(self, data: bytes) -> None:
        """Reads the whole file once, so that a damaged one is refused before it is queued."""
        self._data = data
        self.digest = hashlib.sha256(data).digest()
        with self._opened() as image:
            _check_size(*image.size)
            with _checking:
                self.width, self.height = image.size
                image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
                image.load()
                if image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
                    self.width, self.height = self.height, self.width
                image.close()

    def pixels(self) -> bytes:
        """Returns RGB as a viewer shows it: upright, and on white where it is transparent."""
        with self._opened() as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):
                return image.point(lambda level: level / 257).convert("RGB").tobytes()
            if not image.has_transparency_data:
                return image.convert("RGB").tobytes()
            translucent = image.convert("RGBA")
        page = Image.new("RGB", translucent.size, "white")
        page.paste(translucent, mask=translucent)
        return page.tobytes()

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self._data), formats=_FORMATS) as image:
                yield image
        except UnidentifiedImageError:
            raise RequestError(
                f"An image is in none of the formats {', '.join(_FORMATS)}."
            ) from None
        except Image.DecompressionBombError:
            raise RequestError(_TOO_LARGE) from None
        except MemoryError:
            raise RequestError("There is no memory for an image. Scale it down.") from None
        except RequestError:
            raise
        except Exception as error:  # Each of Pillow's decoders has errors of its own.
            raise RequestError(f"An image is damaged: {error}.") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise RequestError(_TOO_LARGE)
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(
            f"An image of {width} by {height} pixels is over {MAX_ASPECT} times as long as it is "
            "wide. Cut it up."
        )
