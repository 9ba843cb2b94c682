"""The flags of `graftwork serve`, besides the engine's."""

from dataclasses import dataclass
from typing import Literal

from graftwork.api import option


@dataclass(frozen=True)
class ServerOptions:
    """The HTTP server."""

    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(30000, "The port; 0 takes a free one.", minimum=0, maximum=65535)
    max_body_bytes: int = option(16 * 2**20, "The largest request body to accept.", minimum=1)
    sampling_defaults: Literal["model", "openai"] = option(
        "model", "Whose sampling defaults a chat request gets: the checkpoint's or OpenAI's."
    )
    enable_cache_report: bool = option(False, "Count cached prompt tokens in OpenAI's `usage`.")
