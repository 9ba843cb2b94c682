"""Checks prompts that come as vectors. To the prefix cache, each is one image of that length."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftwork.api import RequestError
from graftwork.transport.messages import Frame, ImageSpec


def split_input_embeds(given: Any) -> tuple[bool, list[NDArray[np.float32]]]:
    """Whether it is a batch, and a copy of each prompt's `[tokens, width]`."""
    try:
        is_batch = np.ndim(_on_host(given[0][0])) > 0
        with np.errstate(over="ignore"):
            prompts = [_as_matrix(prompt) for prompt in (given if is_batch else [given])]
    except (TypeError, ValueError, LookupError, OverflowError):
        raise RequestError(
            "input_embeds must hold numbers as [tokens][width], or be a list of such prompts."
        ) from None
    if not all(np.isfinite(prompt).all() for prompt in prompts):
        raise RequestError("input_embeds must hold finite numbers.")
    return is_batch, prompts


def embeds_spec(vectors: NDArray[np.float32], width: int, max_bytes: int) -> ImageSpec:
    if not width:
        raise RequestError("This model takes no input_embeds. Send text or input_ids.")
    if vectors.shape[1] != width:
        raise RequestError(f"input_embeds must be {width} wide, not {vectors.shape[1]}.")
    if vectors.nbytes > max_bytes:
        raise RequestError(
            f"input_embeds takes over {max_bytes >> 20} MiB. Raise max_image_memory_mb."
        )
    data = vectors.reshape(-1).view(np.uint8).data
    digest = hashlib.sha256(b"input_embeds")
    digest.update(data)
    return ImageSpec(
        start=0,
        positions=b"",
        digest=digest.digest(),
        shape=vectors.shape,
        pixels=Frame(data),
        is_input_embeds=True,
    )


def _as_matrix(prompt: Any) -> NDArray[np.float32]:
    matrix = np.asarray(_on_host(prompt))
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "fiu":
        raise ValueError
    return matrix.astype(np.float32, order="C")


def _on_host(value: Any) -> Any:
    """numpy can't read a tensor that is on a device, is bfloat16 or has a gradient."""
    return value.detach().float().cpu().numpy() if hasattr(value, "detach") else value
