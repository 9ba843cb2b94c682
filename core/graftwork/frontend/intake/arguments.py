"""Splits the arguments of a `generate` call into those of each prompt, and checks their types."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from graftwork.api import Caller, RequestError
from graftwork.frontend.intake.checks import convert, is_blank, plain, portable, refuse_unsupported
from graftwork.frontend.intake.input_embeds import split_input_embeds
from graftwork.frontend.intake.pinning import RANK_NAMES

MAX_LOGPROBS = 1024
MAX_PROCESSORS = 16
MAX_CUSTOM_PROCESSOR_LENGTH = 2**21

BOOTSTRAP_NAMES = ("bootstrap_host", "bootstrap_port", "bootstrap_room")

_PROMPT_NAMES = ("prompt", "input_ids", "input_embeds")
_UNSUPPORTED = ("audio_data", "video_data")
_LISTS = ("token_ids_logprob", "logit_processors")
_SCHEMAS = ("json_schema", "structural_tag")
_Key = Annotated[str, Meta(max_length=1024)]


class CallOptions(Struct, kw_only=True):
    """The arguments that hold for a whole call."""

    stream: bool = False
    incremental: bool | None = None
    add_special_tokens: bool = True
    continues_prompt: bool = True
    fit_max_new_tokens: bool = False
    return_prompt_token_ids: bool = False
    return_text_in_logprobs: bool = False


class PromptOptions(Struct, kw_only=True):
    """The arguments that a batch may give once for all prompts, or as a list."""

    sampling_params: Any = {}
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1, lt=2**31)] = -1
    top_logprobs_num: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    token_ids_logprob: Annotated[tuple[Any, ...], Meta(max_length=MAX_LOGPROBS)] = ()
    return_hidden_states: bool = False
    logit_processors: Annotated[tuple[_Key, ...], Meta(max_length=MAX_PROCESSORS)] = ()
    custom_logit_processor: Annotated[str, Meta(max_length=MAX_CUSTOM_PROCESSOR_LENGTH)] = ""
    lora_path: _Key = ""
    rid: _Key = ""
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    cache_salt: _Key = ""
    extra_key: _Key = ""
    metadata: dict[str, Any] = {}

    @property
    def cache_namespace(self) -> str:
        keys = [self.cache_salt, self.extra_key]
        return json.dumps(keys) if any(keys) else ""


class Arguments:
    """`given` holds `generate`'s parameters by name."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        refuse_unsupported({name: given[name] for name in _UNSUPPORTED})
        self.ranks = {name: given[name] for name in RANK_NAMES}
        self.bootstrap = {name: plain(given[name]) for name in BOOTSTRAP_NAMES}
        self.is_probe = Caller.current().is_probe
        self._given = given
        self.call = convert(_given_for(CallOptions, given), CallOptions)
        self.is_text = given["prompt"] is not None
        if sum(given[name] is not None for name in _PROMPT_NAMES) != 1:
            raise RequestError("Give exactly one of prompt, input_ids and input_embeds.")
        self.input_embeds: Sequence[Any] = ()
        self.prompts: Sequence[Any]
        if given["input_embeds"] is not None:
            self.is_batch, self.input_embeds = split_input_embeds(given["input_embeds"])
            self.prompts = [[0] * len(vectors) for vectors in self.input_embeds]
            self.call.continues_prompt = False
        else:
            inputs = plain(given["prompt" if self.is_text else "input_ids"])
            self.is_batch = isinstance(inputs, list | tuple) if self.is_text else _is_nested(inputs)
            self.prompts = inputs if self.is_batch else [inputs]
        self.shares_rid = isinstance(given["rid"], str)
        if not self.prompts:
            raise RequestError("The batch is empty. Give at least one prompt.")
        if self.is_text and not all(isinstance(prompt, str) for prompt in self.prompts):
            raise RequestError("prompt must be a string or a list of them. Pass ids as input_ids.")
        self.images = self._split_images(given["image_data"])
        """Each prompt's, or nothing if there are none at all."""

    @property
    def is_light(self) -> bool:
        """Whether preparing the call takes about a millisecond at most."""
        params = self._given["sampling_params"]
        if isinstance(params, Mapping) and any(params.get(name) is not None for name in _SCHEMAS):
            return False
        if self.input_embeds:
            return False
        return not self.is_batch and not (self.is_text and len(self.prompts[0]) > 2048)

    def per_prompt(self) -> Iterator[PromptOptions]:
        """One for each prompt, checked as it is taken; the same object if nothing differs."""
        shared = _given_for(PromptOptions, self._given)
        lists = {name: v for name, v in shared.items() if self.is_batch and _is_each(name, v)}
        count = len(self.prompts)
        for name, values in lists.items():
            if len(values) != count:
                raise RequestError(
                    f"{name} has {len(values)} items for {count} prompts. "
                    "Give one value, or one for each prompt."
                )
        if not lists:
            return repeat(_prompt_options(shared), count)
        rows = zip(*lists.values(), strict=True)
        return (_prompt_options(shared | dict(zip(lists, row, strict=True))) for row in rows)

    def _split_images(self, data: Any) -> list[list[Any]]:
        count = len(self.prompts)
        if not (everything := image_list(data)):
            return []
        if not (self.is_batch and isinstance(data, list | tuple)):
            return [everything] * count
        if len(data) != count:
            raise RequestError(
                f"image_data has {len(data)} items for {count} prompts. "
                "Give one image for all, or for each prompt an image, a list or None."
            )
        return [image_list(item) for item in data]


def image_list(data: Any) -> list[Any]:
    """The images in `data`, in order. Clients fill unused places with nulls and empty values."""
    items = data if isinstance(data, list | tuple) else [data]
    rows = (item if isinstance(item, list | tuple) else [item] for item in items)
    return [image for row in rows for image in row if not is_blank(image)]


def with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of a call that has fewer than `generate`, as `Arguments` takes them."""
    names = (*CallOptions.__struct_fields__, *PromptOptions.__struct_fields__, *_UNSUPPORTED)
    others = (*RANK_NAMES, *BOOTSTRAP_NAMES, *_PROMPT_NAMES, "image_data")
    return dict.fromkeys((*names, *others)) | dict(given)


def _given_for(record: type[Struct], given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: plain(given[name]) for name in record.__struct_fields__}


def _is_nested(ids: Any) -> bool:
    return isinstance(ids, list | tuple) and bool(ids) and isinstance(plain(ids[0]), list | tuple)


def _is_each(name: str, value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return name not in _LISTS or _is_nested(value) or (bool(value) and value[0] is None)


def _prompt_options(values: Mapping[str, Any]) -> PromptOptions:
    options = convert(values, PromptOptions)
    if not options.rid.isprintable():
        raise RequestError("rid must be printable text.")
    if options.metadata:
        options.metadata = msgspec.msgpack.decode(portable("metadata", options.metadata))
    return options
