"""`graftwork batch`: a file of requests in OpenAI's batch format, without a server."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from graftwork.api import CommandProvider, Provider, hookimpl, option


@dataclass(frozen=True)
class BatchOptions:
    """The batch."""

    input: str = option("", "The requests, one a line.")
    output: str = option("", "The results. A run goes on from what is there.", aliases=("o",))
    max_concurrency: int | None = option(
        None, "Requests in the engine at once. Default: twice as many as can run.", minimum=1
    )
    max_body_bytes: int = option(16 * 2**20, "The largest `body` to accept.", minimum=1)
    sampling_defaults: Literal["model", "openai"] = option(
        "model", "Whose sampling defaults a chat request gets: the checkpoint's or OpenAI's."
    )
    enable_cache_report: bool = option(False, "Count cached prompt tokens in `usage`.")
    return_token_ids: bool = option(False, "Add token ids to choices unless a request says not to.")


@hookimpl
def graftwork_commands() -> Iterator[Provider]:
    yield CommandProvider(
        "batch",
        "graftwork_commands_batch.command:Batch",
        summary="Run a file of requests in OpenAI's batch format, resuming if it was begun.",
        options=BatchOptions,
        positionals=("input",),
    )
