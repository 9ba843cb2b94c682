"""The public Python interface."""

import asyncio
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import msgspec

from graftwork.api import ConfigurationError, EngineError, RequestError, Tokenizer
from graftwork.api.observers import Observer
from graftwork.frontend.buckets import describe_bucket, staged_bucket
from graftwork.frontend.client import Client
from graftwork.frontend.description import ModelInfo, describe_model, describe_server
from graftwork.frontend.hosts import STOP_SECONDS, GuestHost
from graftwork.frontend.intake.checks import convert
from graftwork.frontend.intake.middleware import Chain
from graftwork.frontend.intake.scoring import Scores, Scoring
from graftwork.frontend.logs import startup_logging
from graftwork.frontend.nodes.following import FollowingNode, follow_as_engine
from graftwork.frontend.observers import Observers
from graftwork.frontend.parsers import Parsers
from graftwork.frontend.server_args import ServerArgs, engine_options
from graftwork.frontend.startup import start
from graftwork.frontend.submitter import Submitter
from graftwork.registry import Setup
from graftwork.registry.building import naming_failures
from graftwork.registry.nodes import locate
from graftwork.registry.options import build_options
from graftwork.registry.settings import (
    ModelOptions,
    ProcessOptions,
    RolloutOptions,
    SchedulingOptions,
)
from graftwork.transport import commands

T = TypeVar("T")
Each: TypeAlias = T | Sequence[T | None] | None
"""One value for all prompts, or one for each."""


@dataclass(frozen=True)
class FlushResult:
    success: bool


@dataclass(frozen=True)
class AdapterResult:
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]
    """Each one's path, by name."""


class Engine:
    """Loads a model to generate or encode with. Its methods are safe from any thread or event loop.

    The options are those of `graftwork serve --help`, with underscores. They override any in
    `server_args`. On a node other than 0 the constructor returns only once node 0's engine has
    ended, and what it returns takes no requests.
    """

    _follower: FollowingNode | None = None

    def __init__(self, *, server_args: ServerArgs | None = None, **options: Any) -> None:
        self._start(engine_options(server_args, options))

    @classmethod
    def join(cls, ticket: str) -> Self:
        """An engine with the options and the step loop of the one whose `share` gave `ticket`.

        Its `shutdown` ends only its own requests.
        """
        engine, host = cls.__new__(cls), GuestHost(Path(ticket))
        try:
            engine._start(host.options, host)
        except BaseException:
            host.stop(patient=False)
            raise
        engine._call(commands.GetState)  # The news of earlier updates comes before its reply.
        return engine

    def _start(self, given: Mapping[str, Any], guest: GuestHost | None = None) -> None:
        process = build_options(ProcessOptions, given)
        with startup_logging(process.log_level), naming_failures("Starting"):
            setup = Setup(given)
            self._node = locate(setup)
            if self._node.rank:
                self._follower = follow_as_engine(setup)
                weakref.finalize(self, self._follower.close, STOP_SECONDS)
                return
            started = start(setup, guest)
            host, ready, self._intake = started.host, started.ready, started.intake
            self._model_info = describe_model(setup.get(ModelOptions), ready)
        self._observers = {entry.name: observer for entry, observer in started.observers.items()}
        self._client = Client(
            host,
            Observers(started.observers) if started.observers else None,
            model_path=self._model_info.model_path,
            weight_version=setup.get(RolloutOptions).weight_version,
            num_replicas=self._intake.pinning.num_replicas,
            max_running=ready.resolved["max_running_requests"],
            max_queued=setup.get(SchedulingOptions).max_queued_requests,
            max_image_bytes=self._intake.images.max_bytes,
        )
        weakref.finalize(self, self._client.close)
        if started.observers:
            self._call(commands.Observe)
        self._host = host
        self._private_directory = host.directory
        self._times_stages = process.enable_profiler
        middleware = Chain(started.middleware) if started.middleware else None
        self._submitter = Submitter(
            self._client, self._intake, middleware, show_progress=bool(process.show_progress)
        )
        self._server_info = describe_server(
            setup, ready, self._model_info, self.parsers, started.profiler
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if self._follower and name.startswith("_") and not name.endswith("_"):
                raise EngineError("Only node 0 serves. Call the Engine that has node_rank=0.")
            return object.__getattribute__(self, name)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None under `skip_tokenizer_init`."""
        return self._intake.tokenizer

    @property
    def parsers(self) -> Parsers:
        """What finds tool calls and thinking in a reply."""
        return self._intake.parsers

    @property
    def model_info(self) -> ModelInfo:
        if self._model_info.model_path != self._client.model_path:
            self._model_info = replace(self._model_info, model_path=self._client.model_path)
        return self._model_info

    @property
    def observers(self) -> Mapping[str, Observer]:
        """Those in use, by name."""
        return MappingProxyType(self._observers)

    @property
    def is_alive(self) -> bool:
        """False once it has been shut down or its step loop has failed: with replicas, the last."""
        return self._follower.is_serving if self._follower else self._client.is_alive

    @property
    def is_asked_to_stop(self) -> bool:
        """Whether another node is leaving. It works on for a while, so that requests can finish."""
        return self._host.is_asked_to_stop

    @property
    def lost_replicas(self) -> Mapping[int, str]:
        """Why each replica that has stopped while others serve did so, by `dp_rank`."""
        return MappingProxyType(self._client.lost_replicas)

    @property
    def weight_version(self) -> str:
        """What the last update that gave one called the weights."""
        return self._client.weight_version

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
        bootstrap_host: Each[str] = None,
        bootstrap_port: Each[int] = None,
        bootstrap_room: Each[int] = None,
        data_parallel_rank: int | None = None,
        *,
        routed_dp_rank: int | None = None,
        logit_processors: Each[Sequence[str]] = None,
        rid: Each[str] = None,
        priority: Each[int] = None,
        cache_salt: Each[str] = None,
        extra_key: Each[str] = None,
        metadata: Each[Mapping[str, Any]] = None,
        add_special_tokens: bool = True,
        return_text_in_logprobs: bool = False,
        incremental: bool | None = None,
        continues_prompt: bool = True,
        fit_max_new_tokens: bool = False,
        return_prompt_token_ids: bool = False,
        input_embeds: Any = None,
    ) -> Any:
        """Continue one prompt or a batch, given as text, `input_ids` or `input_embeds`.

        Returns a dict of `text`, `output_ids` and `meta_info`; a list of them for a batch or for
        `n` above one; or with `stream`, an iterator of them that has `close()`. Raises
        `RequestError`, and leaves nothing running, if any part of the call is invalid.
        """
        return self._submitter.generate(locals(), self)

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
        bootstrap_host: Each[str] = None,
        bootstrap_port: Each[int] = None,
        bootstrap_room: Each[int] = None,
        data_parallel_rank: int | None = None,
        *,
        routed_dp_rank: int | None = None,
        logit_processors: Each[Sequence[str]] = None,
        rid: Each[str] = None,
        priority: Each[int] = None,
        cache_salt: Each[str] = None,
        extra_key: Each[str] = None,
        metadata: Each[Mapping[str, Any]] = None,
        add_special_tokens: bool = True,
        return_text_in_logprobs: bool = False,
        incremental: bool | None = None,
        continues_prompt: bool = True,
        fit_max_new_tokens: bool = False,
        return_prompt_token_ids: bool = False,
        input_embeds: Any = None,
    ) -> Any:
        """As `generate`. With `stream`, awaiting it gives an async iterator with `aclose()`."""
        return await self._submitter.async_generate(locals(), self)

    async def async_expand_images(self, input_ids: Sequence[int], image_data: Any) -> list[int]:
        """One prompt with its images' tokens. Middleware may refuse it, but not rewrite it."""
        return await self._submitter.expand_images(input_ids, image_data)

    def score(
        self,
        query: str | Sequence[int] | None = None,
        items: str | Sequence[str] | Sequence[Sequence[int]] | None = None,
        label_token_ids: Sequence[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
    ) -> Scores:
        """For each item, each label's probability of being the token after `query + item`."""
        scoring = Scoring.checked(locals(), self._model_info.vocab_size)
        return scoring.read(self.generate(**scoring.keywords()))

    async def async_score(
        self,
        query: str | Sequence[int] | None = None,
        items: str | Sequence[str] | Sequence[Sequence[int]] | None = None,
        label_token_ids: Sequence[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
    ) -> Scores:
        scoring = Scoring.checked(locals(), self._model_info.vocab_size)
        return scoring.read(await self.async_generate(**scoring.keywords()))

    def encode(
        self,
        prompt: str | Sequence[str] | None = None,
        image_data: Any = None,
        audio_data: Any = None,
        video_data: Any = None,
        dimensions: int | None = None,
        *,
        input_ids: Each[Sequence[int]] = None,
        rid: Each[str] = None,
        priority: Each[int] = None,
        cache_salt: Each[str] = None,
        extra_key: Each[str] = None,
        metadata: Each[Mapping[str, Any]] = None,
        routed_dp_rank: int | None = None,
    ) -> Any:
        """A dict of `embedding` and `meta_info`, or a list for a batch. A classifier gives logits.

        `dimensions` keeps the first so many values, at unit length if the whole was.
        """
        return self._submitter.pool(locals(), "encode", self)

    async def async_encode(
        self,
        prompt: str | Sequence[str] | None = None,
        image_data: Any = None,
        audio_data: Any = None,
        video_data: Any = None,
        dimensions: int | None = None,
        *,
        input_ids: Each[Sequence[int]] = None,
        rid: Each[str] = None,
        priority: Each[int] = None,
        cache_salt: Each[str] = None,
        extra_key: Each[str] = None,
        metadata: Each[Mapping[str, Any]] = None,
        routed_dp_rank: int | None = None,
    ) -> Any:
        return await self._submitter.async_pool(locals(), "encode", self)

    def classify(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        input_ids: Each[Sequence[int]] = None,
        rid: Each[str] = None,
        priority: Each[int] = None,
        cache_salt: Each[str] = None,
        extra_key: Each[str] = None,
        metadata: Each[Mapping[str, Any]] = None,
        routed_dp_rank: int | None = None,
    ) -> Any:
        """A dict of `label`, `probs` and `meta_info`, or a list of them for a batch."""
        return self._submitter.pool(locals(), "classify", self)

    async def async_classify(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        input_ids: Each[Sequence[int]] = None,
        rid: Each[str] = None,
        priority: Each[int] = None,
        cache_salt: Each[str] = None,
        extra_key: Each[str] = None,
        metadata: Each[Mapping[str, Any]] = None,
        routed_dp_rank: int | None = None,
    ) -> Any:
        return await self._submitter.async_pool(locals(), "classify", self)

    def rerank(
        self,
        prompt: Sequence[Sequence[str]],
        *,
        rid: Each[str] = None,
        priority: Each[int] = None,
        cache_salt: Each[str] = None,
        extra_key: Each[str] = None,
        metadata: Each[Mapping[str, Any]] = None,
        routed_dp_rank: int | None = None,
    ) -> Any:
        """For each `[query, document]`, in order, a dict whose `embedding` is the pair's score."""
        return self._submitter.pool(locals(), "rerank", self)

    async def async_rerank(
        self,
        prompt: Sequence[Sequence[str]],
        *,
        rid: Each[str] = None,
        priority: Each[int] = None,
        cache_salt: Each[str] = None,
        extra_key: Each[str] = None,
        metadata: Each[Mapping[str, Any]] = None,
        routed_dp_rank: int | None = None,
    ) -> Any:
        return await self._submitter.async_pool(locals(), "rerank", self)

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> None:
        """End the live requests that `rid` names, if any. They return their output so far."""
        if not (abort_all or isinstance(rid, str)):
            raise RequestError("Give the rid to abort, or abort_all=True.")
        if abort_all or rid:
            self._client.abort(None if abort_all else rid)

    def flush_cache(self) -> FlushResult:
        """Empty the prefix cache. That fails while requests run, or wait to."""
        return FlushResult(self._call(commands.FlushCache))

    def clear_hicache_storage(self) -> None:
        """Drop every page in the cache tier's storage, those of other servers too."""
        self._call(commands.ClearStorage)

    def pause_generation(self, mode: str = "abort") -> None:
        """Run no step until `continue_generation`. New requests wait.

        Live ones are ended (`abort`), requeued without their KV (`retract`) or kept (`in_place`).
        """
        self._call(commands.Pause, mode=mode)

    def continue_generation(self) -> None:
        self._call(commands.Continue)

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Free `kv_cache`, `weights`, `cuda_graph` or all, in an idle or paused engine."""
        self._call(commands.ReleaseMemory, tags=tags)

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Take released memory back. Weights that had no backup must then be updated."""
        self._call(commands.ResumeMemory, tags=tags)

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        load_format: str | None = None,
        *,
        flush_cache: bool = True,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str, int]:
        """Load all weights from a checkpoint. Gives success, a message, and how many requests wait.

        Like every update, it is checked first, and written once earlier requests have ended or
        been paused. A refused one changes nothing.
        """
        model_path = _as_text(model_path)
        try:
            message, num_paused = self._call(commands.UpdateFromDisk, **locals())
        except RequestError as error:
            return False, str(error), 0
        return True, message, num_paused

    def update_weights_from_tensor(
        self,
        named_tensors: Any,
        load_format: str | None = None,
        flush_cache: bool = True,
        *,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """Replace some weights, given as `(checkpoint name, tensor)` pairs or as a dict."""
        given = locals()

        def update() -> Any:
            if load_format is not None:
                raise RequestError("load_format is not supported. Use the checkpoint's names.")
            if self._node.local_count < self._node.count:
                raise RequestError(
                    "Tensors given here don't reach the other nodes. Use "
                    "update_weights_from_distributed or update_weights_from_disk."
                )
            directory = self._private_directory if self.is_alive else None
            with staged_bucket(named_tensors, directory) as (path, tensors):
                return self._call(commands.UpdateFromFile, **given, path=path, tensors=tensors)[0]

        return _outcome(update)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = "weight_update_group",
        backend: str = "nccl",
    ) -> tuple[bool, str]:
        """Join the group that a trainer is creating as rank 0. Ranks run from `rank_offset` up."""
        given = locals()
        return _outcome(lambda: self._call(commands.JoinGroup, **given))

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str = "weight_update_group",
        flush_cache: bool = True,
        *,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """Replace some weights with tensors that the trainer broadcasts, in this order."""
        given = locals()

        def update() -> Any:
            tensors = describe_bucket(names, dtypes, shapes)
            return self._call(commands.UpdateFromGroup, **given, tensors=tensors)[0]

        return _outcome(update)

    def destroy_weights_update_group(
        self, group_name: str = "weight_update_group"
    ) -> tuple[bool, str]:
        return _outcome(lambda: self._call(commands.LeaveGroup, group_name=group_name))

    def begin_weight_update(self) -> tuple[bool, str]:
        """Optional: make requests wait until `end_weight_update`, so none runs between buckets."""
        return _outcome(lambda: self._call(commands.BeginUpdate))

    def end_weight_update(self) -> tuple[bool, str]:
        return _outcome(lambda: self._call(commands.EndUpdate))

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], pinned: bool = False
    ) -> AdapterResult:
        """Read and check an adapter while other requests go on. A `pinned` one keeps its slot."""
        return self._change_adapters(
            commands.LoadAdapter, lora_name=lora_name, lora_path=_as_text(lora_path), pinned=pinned
        )

    def unload_lora_adapter(self, lora_name: str) -> AdapterResult:
        """Refuse new requests for an adapter, and return once its live ones have ended."""
        return self._change_adapters(commands.UnloadAdapter, lora_name=lora_name)

    def list_lora_adapters(self) -> dict[str, str]:
        """Each loaded one's path, by name."""
        return dict(self._call(commands.ListAdapters) if self._intake.takes_adapters else {})

    def start_profile(
        self,
        *,
        output_dir: str | os.PathLike[str] | None = None,
        start_step: int | None = None,
        num_steps: int | None = None,
        activities: Sequence[str] | None = None,
        with_stack: bool | None = None,
        record_shapes: bool | None = None,
        profile_by_stage: bool | None = None,
    ) -> None:
        """Have the profiler trace the coming steps, for `num_steps` or until `stop_profile`."""
        output_dir = _as_text(output_dir or os.environ.get("SGLANG_TORCH_PROFILER_DIR") or "/tmp")
        self._call(commands.StartTrace, **locals())

    def stop_profile(self) -> None:
        """Return once the trace has been written."""
        self._call(commands.StopTrace)

    def get_stage_times(self, reset: bool = False) -> dict[str, dict[str, float]]:
        """`count`, `total_seconds` and `max_seconds` for each stage of a step."""
        if not self._times_stages:
            raise RequestError("Times per stage need an engine with enable_profiler.")
        times: dict[str, dict[str, float]] = self._call(commands.GetStageTimes, reset=reset)
        return times

    def get_server_info(self) -> dict[str, Any]:
        """Every option as resolved, the engine's limits, and its state now."""
        return self._info_with(self._call(commands.GetState))

    async def async_get_server_info(self) -> dict[str, Any]:
        return self._info_with(await asyncio.wrap_future(self._client.call(commands.GetState())))

    @contextmanager
    def share(self) -> Iterator[str]:
        """A ticket with which one other process of this user can `Engine.join` this one.

        When the block ends, that engine stops and its requests are aborted.
        """
        if self._private_directory is None:
            raise ConfigurationError("An engine with in_process can't be shared. Leave that out.")
        self._client.is_shared = True
        seat = self._call(commands.OpenSeat)
        ticket = GuestHost.ticket(self._private_directory, seat)
        try:
            ticket.touch()
            yield str(ticket)
        finally:
            ticket.unlink(missing_ok=True)
            with suppress(EngineError):  # Not awaited, as the loop may be in a long step.
                self._client.call(commands.CloseSeat(seat))

    def shutdown(self) -> None:
        """Stop the step loop and free its memory. Live requests raise `EngineError`."""
        if self._follower:
            self._follower.close(STOP_SECONDS)
        else:
            self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _call(self, kind: type[commands.Command], /, **given: Any) -> Any:
        """Run the command that those of `given` which are its fields describe."""
        fields = {name: given[name] for name in kind.__struct_fields__ if name in given}
        command: commands.Command = convert(fields, kind)
        return self._client.call(command).result()

    def _change_adapters(self, kind: type[commands.Command], **given: Any) -> AdapterResult:
        try:
            if not self._intake.takes_adapters:
                raise RequestError("Adapters need an engine with enable_lora or lora_paths.")
            return AdapterResult(True, "", self._call(kind, **given))
        except RequestError as error:
            return AdapterResult(False, str(error), self.list_lora_adapters())

    def _info_with(self, state: dict[str, Any] | list[dict[str, Any]]) -> dict[str, Any]:
        return {
            **msgspec.json.decode(self._server_info),
            "model_path": self._client.model_path,
            "weight_version": self.weight_version,
            "internal_states": state if isinstance(state, list) else [state],
            "lost_replicas": sorted(self.lost_replicas),
        }


def _outcome(work: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, work()
    except RequestError as error:
        return False, str(error)


def _as_text(path: str | os.PathLike[str]) -> str:
    return os.fspath(path) if isinstance(path, os.PathLike) else path
