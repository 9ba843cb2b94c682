"""Checks that the base weights which are saved beside an adapter are the model's own."""

from collections.abc import Iterator

import torch

from graftwork.api import Platform, RequestError
from graftwork_lora_torch.reading import BaseCopy
from graftwork_lora_torch.slots import PIECE_BYTES


def compare_with_base(platform: Platform, copy: BaseCopy) -> Iterator[None]:
    """Yields after each piece, and raises unless the copy is the model's weight, up to rounding."""
    weight = copy.weight
    all_close = torch.ones(1, dtype=torch.bool, device=platform.device)
    for start in range(0, len(copy.stored), PIECE_BYTES):
        if not weight.untyped_storage().nbytes():
            raise RequestError(
                f"{copy.name} must be compared with the model's weights, which are released. "
                "Call resume_memory_occupation first."
            )
        theirs = platform.upload(copy.stored[start : start + PIECE_BYTES]).view(weight.dtype)
        ours = weight.view(-1)[start // weight.itemsize :][: len(theirs)]
        all_close &= ((theirs - ours).abs() <= ours.abs() / 64 + 1e-6).all()
        yield
    verdict = platform.download(all_close)
    yield  # A step goes by, so that the wait is for nothing.
    if not verdict.wait()[0]:
        raise RequestError(
            f"The adapter's {copy.name} differs from the model's, and can't be applied. Check that "
            "it was made for this model. If that weight was trained, merge the adapter."
        )
