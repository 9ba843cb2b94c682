"""Graftwork, under SGLang's import name."""

from typing import Any

import graftwork

__all__ = ["Engine", "ServerArgs", "__version__"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(graftwork, name)
    raise AttributeError(
        f"module 'sglang' has no attribute {name!r}: it is Graftwork's stand-in, "
        "which has Engine and ServerArgs."
    )
