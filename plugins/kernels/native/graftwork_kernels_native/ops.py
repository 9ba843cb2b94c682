"""The structs of `c/ops.h`, which explains their fields."""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any, ClassVar

import torch

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
MODEL_TYPES = (torch.float32, torch.bfloat16)
CODES = {"int8": 3, "e4m3": 4, "int4": 5, "e2m1": 6, "table": 6}
ACTIVATIONS = {"silu": 1, "gelu": 2, "gelu_tanh": 3, "clamped_silu": 4}
PROJECT, UNPACK, NORM, GATE, HEADS, ATTEND, SAMPLE = range(7)


def _fields(text: str, **structs: type[Structure]) -> list[tuple[str, Any]]:
    """`*name` is a pointer, `.name` a double, and any other an integer or one of `structs`."""
    marked = {"*": c_void_p, ".": c_double}
    return [
        (word.lstrip("*."), marked.get(word[0]) or structs.get(word, c_int64))
        for word in text.split()
    ]


class Matrix(Structure):
    _fields_: ClassVar = _fields("type rows inputs *data group scale_type *scales *offsets *table")


class Gating(Structure):
    _fields_: ClassVar = _fields("activation .alpha .limit")


class Project(Structure):
    _fields_: ClassVar = _fields(
        "kind type tokens *x x_stride *norm .eps weight *bias gating accumulate out_type *out "
        "*scratch *experts top_k",
        weight=Matrix,
        gating=Gating,
    )


class Unpack(Structure):
    _fields_: ClassVar = _fields("kind type weight *out", weight=Matrix)


class Rowwise(Structure):
    _fields_: ClassVar = _fields(
        "kind type tokens width *x x_stride *norm .eps gating *out", gating=Gating
    )


class Heads(Structure):
    _fields_: ClassVar = _fields(
        "kind type tokens heads kv_heads head_dim *qkv *query_norm *key_norm .query_eps .key_eps "
        "*table table_width *positions *slots *queries *keys *values"
    )


class Plan(Structure):
    _fields_: ClassVar = _fields(
        "num_jobs num_lone_jobs num_merges *jobs *lone_jobs *members *merges *parts"
    )


class Attend(Structure):
    _fields_: ClassVar = _fields(
        "kind type heads kv_heads head_dim out_dim window .scale .softcap *queries *keys *values "
        "*sinks *pages pages_per_row page_size *plan *out"
    )


class Sample(Structure):
    _fields_: ClassVar = _fields(
        "kind requests vocab *logits *rows *positions *temperature *top_k *top_p *min_p *seed "
        "*weights *out"
    )
