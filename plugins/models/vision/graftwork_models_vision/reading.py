"""From each form that `image_data` takes to an upright RGB image, within the limits.

The errors here and in `download` are predicates, which get the image's number as their subject.
"""

import base64
import io
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote, unquote_to_bytes

import msgspec
from PIL import Image, ImageOps, UnidentifiedImageError

from graftwork.api import ConfigurationError, RequestError
from graftwork_models_vision.download import Downloader, too_large
from graftwork_models_vision.options import ImageOptions

T = TypeVar("T")

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Not all of Pillow's, some of which run other programs."""
_MAX_PATH = 4096


class _Counts(msgspec.Struct):
    image: Annotated[int, msgspec.Meta(ge=0)] = 32


class ImageReader:
    def __init__(self, options: ImageOptions) -> None:
        self._options = options
        self._max_bytes = options.media_url_max_file_size_mb << 20
        self._max_images = _max_images(options.limit_mm_data_per_request)
        self._roots = [_directory(path) for path in options.allowed_local_media_paths]
        self._downloader = Downloader(options)
        Image.init()
        self._formats = [name for name in FORMATS if name in Image.OPEN]

    def read(
        self, sources: Sequence[Any], is_remote: bool, finish: Callable[[Image.Image], T]
    ) -> Iterator[T]:
        """`finish` of each of a prompt's images, one at a time."""
        if len(sources) > self._max_images:
            raise RequestError(
                f"The prompt has {len(sources)} images, and the limit is {self._max_images}. "
                "Send fewer, or raise limit_mm_data_per_request."
            )
        seconds = self._options.media_url_timeout
        for number, given in enumerate(sources, 1):
            try:
                started = time.monotonic()
                source = self._load(given, is_remote, started + seconds)
                seconds -= time.monotonic() - started
                result = finish(self._decode(source))
            except RequestError as error:
                raise RequestError(f"Image {number} {error}") from None
            yield result

    def _load(self, source: Any, is_remote: bool, deadline: float) -> Image.Image | bytes:
        source = (
            source.get("url") if isinstance(source, Mapping) else getattr(source, "url", source)
        )
        if isinstance(source, Image.Image):
            return source
        if isinstance(source, os.PathLike):
            source = Path(source).expanduser().absolute().as_uri()
        if isinstance(source, str):
            source = self._from_text(source.strip(), is_remote, deadline)
        if not isinstance(source, bytes | bytearray | memoryview):
            raise RequestError("must be a PIL image, bytes, base64, a data URL, a path or a URL.")
        if len(source) > self._max_bytes:
            raise too_large(self._max_bytes)
        return bytes(source)

    def _from_text(self, text: str, is_remote: bool, deadline: float) -> bytes:
        start = text[:8].lower()
        if start.startswith(("http://", "https://")):
            return self._downloader.fetch(text, self._max_bytes, deadline)
        if len(text) > 3 * self._max_bytes:
            raise too_large(self._max_bytes)
        if start.startswith("data:"):
            header, _, data = text.partition(",")
            with suppress(ValueError):
                content = unquote_to_bytes(data)
                return _from_base64(content) if header.lower().endswith("base64") else content
            raise RequestError("is a data URL whose base64 is damaged. Encode it again.")
        # A path comes first, as some are valid base64.
        path = unquote(text[7:]) if start.startswith("file://") else text
        if (file := self._from_file(path, is_remote)) is not None:
            return file
        with suppress(ValueError):
            return _from_base64(text.encode())
        # The same whether the file exists or not, so that nobody can probe for names.
        rule = " Over HTTP, it must be under allowed_local_media_paths." if is_remote else ""
        raise RequestError(f"is not base64, a URL, or the path of a file that can be read.{rule}")

    def _from_file(self, name: str, is_remote: bool) -> bytes | None:
        is_free = not is_remote or (self._options.allow_local_media_files and not self._roots)
        if len(name) < _MAX_PATH and (is_free or self._roots):
            with suppress(OSError, ValueError, RuntimeError):
                path = Path(name).expanduser().resolve()
                if (is_free or any(map(path.is_relative_to, self._roots))) and path.is_file():
                    with path.open("rb") as file:
                        return file.read(self._max_bytes + 1)
        return None

    def _decode(self, source: Image.Image | bytes) -> Image.Image:
        limit = self._options.max_image_pixels
        try:
            if isinstance(source, bytes):
                source = Image.open(io.BytesIO(source), formats=self._formats)  # Only the header.
            if 0 < source.width * source.height <= limit:
                return ImageOps.exif_transpose(source).convert("RGB")
            size = f"{source.width} x {source.height}"
        except Image.DecompressionBombError:
            size = "too many"
        except UnidentifiedImageError:
            raise RequestError(f"is in none of the formats {', '.join(self._formats)}.") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise RequestError(f"is damaged or cut short: {str(error)[:100]}.") from None
        raise RequestError(
            f"has {size} pixels, and must have 1 to {limit}. Resize it, or raise max_image_pixels."
        )


def _from_base64(text: bytes) -> bytes:
    """In either alphabet, wrapped in lines or not, padded or not."""
    bare = b"".join(text.split()).rstrip(b"=")
    return base64.b64decode(bare + b"=" * (-len(bare) % 4), b"-_", validate=True)


def _max_images(limits: str | Mapping[str, Any]) -> int:
    try:
        values = msgspec.json.decode(limits) if isinstance(limits, str) else limits
        return msgspec.convert(values, _Counts).image
    except msgspec.DecodeError as error:
        raise ConfigurationError(
            f'limit_mm_data_per_request must be like {{"image": 4}}: {error}'
        ) from None


def _directory(name: str) -> Path:
    if not name or not (path := Path(name).expanduser().resolve()).is_dir():
        raise ConfigurationError(f"{name!r} in allowed_local_media_paths is not a directory.")
    return path
