"""The public Python interface."""

import asyncio
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeVar

import msgspec

import graftwork
from graftwork.api import RequestError, Tokenizer
from graftwork.frontend.args import ServerArgs, engine_options
from graftwork.frontend.arguments import Arguments
from graftwork.frontend.client import Client
from graftwork.frontend.logs import startup_logging
from graftwork.frontend.sampling import usable_defaults
from graftwork.frontend.startup import start
from graftwork.frontend.streams import AsyncStream, Stream, async_collect, collect
from graftwork.registry import Setup
from graftwork.registry.options import build_options
from graftwork.registry.settings import ModelOptions, ProcessOptions
from graftwork.transport.messages import Ready

T = TypeVar("T")
Each: TypeAlias = T | Sequence[T | None] | None
"""One value for all prompts, or one for each."""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    model_path: str
    served_model_name: str
    architecture: str
    vocab_size: int
    context_length: int
    sampling_defaults: Mapping[str, float]
    """What the checkpoint recommends for chat. `generate` does not apply it."""


@dataclass(frozen=True)
class FlushResult:
    success: bool


class Engine:
    """Loads a model and generates from it. Its methods are safe from any thread or event loop.

    The options are those of `graftwork serve --help`, with underscores. They override any in
    `server_args`.
    """

    def __init__(self, *, server_args: ServerArgs | None = None, **options: Any) -> None:
        given = engine_options(server_args, options)
        process = build_options(ProcessOptions, given)
        with startup_logging(process.log_level):
            setup = Setup(given)
            host, ready, self._intake = start(setup)
            self._model_info = _describe_model(setup.get(ModelOptions), ready)
        self._client = Client(host)
        weakref.finalize(self, self._client.close)
        self._show_progress = bool(process.show_progress)
        self._server_info = _describe_server(setup, ready, self._model_info)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None under `skip_tokenizer_init`."""
        return self._intake.tokenizer

    @property
    def model_info(self) -> ModelInfo:
        return self._model_info

    @property
    def is_alive(self) -> bool:
        """False once it has been shut down or its step loop has failed."""
        return self._client.is_alive

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Each[Mapping[str, Any]] = None,
        input_ids: Each[Sequence[int]] = None,
        image_data: Any = None,
        audio_data: Any = None,
        video_data: Any = None,
        return_logprob: Each[bool] = False,
        logprob_start_len: Each[int] = None,
        top_logprobs_num: Each[int] = None,
        token_ids_logprob: Each[Sequence[int]] = None,
        lora_path: Each[str] = None,
        custom_logit_processor: Each[str] = None,
        return_hidden_states: Each[bool] = False,
        stream: bool = False,
        *,
        rid: Each[str] = None,
        priority: Each[int] = None,
        cache_salt: Each[str] = None,
        extra_key: Each[str] = None,
        metadata: Each[Mapping[str, Any]] = None,
        add_special_tokens: bool = True,
        return_text_in_logprobs: bool = False,
        incremental: bool | None = None,
        continues_prompt: bool = True,
    ) -> Any:
        """Continue one prompt or a batch, given as text or as `input_ids`.

        Returns a dict of `text`, `output_ids` and `meta_info`; a list of them for a batch or for
        `n` above one; or with `stream`, an iterator of them that has `close()`. Raises
        `RequestError`, and leaves nothing running, if any part of the call is invalid.
        """
        arguments = Arguments(locals())
        job = self._intake.open(arguments)
        chunks = Stream(job, self._client, self)
        self._client.submit(job, self._intake.portions(arguments))
        return chunks if stream else collect(chunks, show_progress=self._show_progress)

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Each[Mapping[str, Any]] = None,
        input_ids: Each[Sequence[int]] = None,
        image_data: Any = None,
        audio_data: Any = None,
        video_data: Any = None,
        return_logprob: Each[bool] = False,
        logprob_start_len: Each[int] = None,
        top_logprobs_num: Each[int] = None,
        token_ids_logprob: Each[Sequence[int]] = None,
        lora_path: Each[str] = None,
        custom_logit_processor: Each[str] = None,
        return_hidden_states: Each[bool] = False,
        stream: bool = False,
        *,
        rid: Each[str] = None,
        priority: Each[int] = None,
        cache_salt: Each[str] = None,
        extra_key: Each[str] = None,
        metadata: Each[Mapping[str, Any]] = None,
        add_special_tokens: bool = True,
        return_text_in_logprobs: bool = False,
        incremental: bool | None = None,
        continues_prompt: bool = True,
    ) -> Any:
        """As `generate`. With `stream`, awaiting it gives an async iterator with `aclose()`."""
        arguments = Arguments(locals())
        job = self._intake.open(arguments)
        chunks = AsyncStream(job, self._client, self)
        portions = self._intake.portions(arguments)
        if arguments.is_light:
            self._client.submit(job, portions)
        else:
            try:
                await asyncio.to_thread(self._client.submit, job, portions)
            except asyncio.CancelledError:
                await chunks.aclose()
                raise
        return chunks if stream else await async_collect(chunks)

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> None:
        """End the live requests that `rid` names, if any. They return their output so far."""
        if not (abort_all or isinstance(rid, str)):
            raise RequestError("Give the rid to abort, or abort_all=True.")
        if abort_all or rid:
            self._client.abort(None if abort_all else rid)

    def flush_cache(self) -> FlushResult:
        """Empty the prefix cache. That fails while requests run or wait."""
        return FlushResult(self._client.call("flush_cache").result())

    def get_server_info(self) -> dict[str, Any]:
        """Every option as resolved, the engine's limits, and its state now."""
        return self._info_with(self._client.call("state").result())

    async def async_get_server_info(self) -> dict[str, Any]:
        return self._info_with(await asyncio.wrap_future(self._client.call("state")))

    def shutdown(self) -> None:
        """Stop the step loop and free its memory. Live requests raise `EngineError`."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _info_with(self, state: dict[str, Any]) -> dict[str, Any]:
        return {**msgspec.json.decode(self._server_info), "internal_states": [state]}


def _describe_model(model: ModelOptions, ready: Ready) -> ModelInfo:
    return ModelInfo(
        model_path=model.model_path,
        served_model_name=model.served_model_name or model.model_path,
        architecture=ready.architecture,
        vocab_size=ready.limits.vocab_size,
        context_length=ready.limits.context_length,
        sampling_defaults=usable_defaults(ready.sampling_defaults),
    )


def _describe_server(setup: Setup, ready: Ready, model: ModelInfo) -> bytes:
    """As JSON, so that each caller gets a copy of its own."""
    values = setup.values() | ready.resolved
    info = values | {f"{kind}_backend": name for kind, name in setup.built if "tokenizer" in kind}
    info |= {
        "plugins": [_plugin_name(plugin) for plugin in values["plugins"]],
        "tokenizer_path": values["tokenizer_path"] or model.model_path,
        "served_model_name": model.served_model_name,
        "context_length": model.context_length,
        "max_total_num_tokens": ready.limits.pool_tokens,
        "max_req_input_len": ready.limits.max_request_tokens,
        "status": "ready",
        "version": graftwork.__version__,
    }
    return msgspec.json.encode(info, enc_hook=repr)


def _plugin_name(plugin: object) -> str:
    return plugin if isinstance(plugin, str) else getattr(plugin, "__name__", type(plugin).__name__)
