"""The flags of `graftwork serve`, besides the engine's."""

from dataclasses import dataclass
from typing import Literal

from graftwork.api import ConfigurationError, option

KEY_OPTIONS = ("api_key", "admin_api_key")


@dataclass(frozen=True, kw_only=True, repr=False)  # A repr would show the keys.
class ServerOptions:
    """The HTTP server."""

    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 is every interface.")
    port: int = option(30000, "The port; 0 takes a free one.", minimum=0, maximum=65535)
    tokenizer_worker_num: int = option(
        1, "Processes that serve HTTP, tokenize and detokenize.", minimum=1, maximum=64
    )
    api_key: str | None = option(None, "The key that clients must send.")
    admin_api_key: str | None = option(
        None, "Turns on the routes for weights, memory, pausing and profiling, for this key."
    )
    allowed_origins: tuple[str, ...] = option((), "Web origins that browsers may call from, or *.")
    routes: tuple[str, ...] = option((), "Sets of routes to serve besides the default ones.")
    disable_routes: tuple[str, ...] = option((), "Default sets of routes to leave out.")
    max_body_bytes: int = option(16 * 2**20, "The largest request body to accept.", minimum=1)
    max_weights_body_bytes: int = option(
        2 * 2**30, "The same for /update_weights_from_tensor.", minimum=1
    )
    drain_timeout: float = option(
        20.0, "Seconds that requests may go on after SIGTERM, until they are aborted.", minimum=0
    )
    log_level_http: Literal["debug", "info", "warning", "error", "critical"] | None = option(
        None, "The log level for HTTP, where info has a line for each request. Default: log_level."
    )
    uvicorn_access_log_exclude_prefixes: tuple[str, ...] = option(
        (), "Leave out those lines for paths that begin so, such as /health."
    )
    skip_server_warmup: bool = option(False, "Report ready without running a request first.")
    sampling_defaults: Literal["model", "openai"] = option(
        "model", "Whose sampling defaults a chat request gets: the checkpoint's or OpenAI's."
    )
    enable_cache_report: bool = option(False, "Count cached prompt tokens in OpenAI's `usage`.")
    return_token_ids: bool = option(
        False, "Add token ids to OpenAI's choices unless the request says otherwise."
    )

    def __post_init__(self) -> None:
        for name in KEY_OPTIONS:
            key = getattr(self, name)
            # An empty key would leave the server open, and is most likely an unset variable.
            if key is not None and not (key and key == key.strip() and key.isprintable()):
                raise ConfigurationError(
                    f"{name} is empty, or has control characters or spaces at its ends. "
                    "Give a key that fits in a header, or leave the option out."
                )
