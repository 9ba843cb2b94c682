"""Graftwork: an LLM inference engine in which everything is a plugin."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graftwork.api import CustomLogitProcessor
    from graftwork.frontend.engine import Engine
    from graftwork.frontend.server_args import ServerArgs

    __version__: str

__all__ = ["CustomLogitProcessor", "Engine", "ServerArgs", "__version__"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # On demand, so that a plugin's `import graftwork.api` doesn't load the front end.
        from importlib import import_module, metadata

        match name:
            case "CustomLogitProcessor":
                return import_module("graftwork.api").CustomLogitProcessor
            case "Engine":
                return import_module("graftwork.frontend.engine").Engine
            case "ServerArgs":
                return import_module("graftwork.frontend.server_args").ServerArgs
            case "__version__":
                return metadata.version("graftwork-core")
        raise AttributeError(f"module 'graftwork' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
