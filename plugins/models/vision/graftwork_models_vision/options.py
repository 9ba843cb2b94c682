"""The limits on images, and where they may come from."""

from dataclasses import dataclass
from typing import Any

from graftwork.api import option


@dataclass(frozen=True)
class ImageOptions:
    """Images."""

    allowed_media_domains: tuple[str, ...] = option(
        (), "The hosts that image URLs may name, or `*` for any. Default: no URL is fetched."
    )
    allow_private_media_hosts: bool = option(
        False, "Let those hosts have private, loopback or link-local addresses."
    )
    allowed_local_media_paths: tuple[str, ...] = option(
        (), "The directories whose images an HTTP request may name by path. Default: none."
    )
    allow_local_media_files: bool = option(
        False, "Let an HTTP request name any image file, unless such directories are given."
    )
    media_url_timeout: float = option(
        10.0, "Seconds for fetching all the images of a prompt.", minimum=0.001, maximum=3600
    )
    media_url_max_file_size_mb: int = option(
        32, "MiB in an image file, whether it is fetched, read or sent.", minimum=1
    )
    max_image_pixels: int = option(
        2**26, "Pixels in an image, before it is resized for the model.", minimum=1
    )
    limit_mm_data_per_request: str | dict[str, Any] = option(
        '{"image": 32}', "A JSON object whose `image` is the most images in a prompt."
    )
