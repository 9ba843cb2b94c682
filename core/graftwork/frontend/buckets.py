"""Describes a bucket of weights, and writes its bytes to a file for the step loop to map."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from graftwork.api import RequestError
from graftwork.frontend.intake.checks import convert, plain
from graftwork.transport.commands import Size, TensorInfo

_ALIGNMENT = 64
_PAYLOAD_DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I8": ("int8", 1),
    "U8": ("uint8", 1),
}


class _PayloadEntry(msgspec.Struct):
    dtype: str
    shape: tuple[Size, ...]
    data_offsets: tuple[Size, Size]


@contextmanager
def staged_bucket(given: Any, directory: Path | None) -> Iterator[tuple[str, list[TensorInfo]]]:
    """A file that only this user can read, and what is in it.

    `given` is tensors by name, as pairs or a mapping, or the bytes of a safetensors file.
    """
    with ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(tempfile.NamedTemporaryFile(dir=directory))
            if isinstance(given, bytes | bytearray | memoryview):
                bucket = _describe_payload(memoryview(given))
                file.write(given)
            else:
                bucket = [_write_tensor(name, tensor, file) for name, tensor in _pairs(given)]
            file.flush()
        except OSError as error:
            with suppress(OSError):  # Closing tries the failed write again.
                cleanup.close()
            raise RequestError(
                f"The update can't be staged: {error}. Send smaller buckets, or set TMPDIR."
            ) from None
        if not bucket:
            raise RequestError("The update holds no tensors. Give at least one.")
        yield file.name, bucket


def describe_bucket(names: Any, dtypes: Any, shapes: Any) -> list[TensorInfo]:
    columns = names, dtypes, shapes
    if not all(isinstance(c, list | tuple) and c and len(c) == len(names) for c in columns):
        raise RequestError("names, dtypes and shapes must be lists with one item for each tensor.")
    return [_info(name, dtype, plain(shape)) for name, dtype, shape in zip(*columns, strict=True)]


def _info(name: Any, dtype: Any, shape: Any, offset: int = 0) -> TensorInfo:
    shape = tuple(shape) if isinstance(shape, tuple) else shape
    values = {"name": name, "dtype": str(dtype), "shape": shape, "offset": offset}
    return convert(values, TensorInfo)


def _pairs(given: Any) -> Any:
    import torch

    problem = RequestError("named_tensors must be (name, tensor) pairs, or safetensors as bytes.")
    pairs = given.items() if isinstance(given, Mapping) else given
    if not hasattr(pairs, "__iter__"):
        raise problem
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and torch.is_tensor(pair[1])):
            raise problem
        yield pair


def _write_tensor(name: Any, tensor: Any, file: IO[bytes]) -> TensorInfo:
    import torch

    file.write(bytes(-file.tell() % _ALIGNMENT))
    info = _info(name, tensor.dtype, tensor.shape, file.tell())
    try:
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    except (RuntimeError, TypeError) as error:
        raise RequestError(f"{name} must be a whole, dense tensor with data: {error}") from None
    file.write(data)
    return info


def _describe_payload(payload: memoryview) -> list[TensorInfo]:
    """The payload is the length of a JSON header in eight bytes, the header, and the data."""
    start = 8 + int.from_bytes(payload[:8], "little")
    try:
        header = msgspec.json.decode(payload[8:start], type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(v, type=_PayloadEntry) for name, v in header.items()}
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise RequestError("The tensors must be in the safetensors format.") from None
    bucket = []
    for name, entry in entries.items():
        if entry.dtype not in _PAYLOAD_DTYPES:
            raise RequestError(f"A tensor's dtype must be one of {', '.join(_PAYLOAD_DTYPES)}.")
        (dtype, width), (first, end) = _PAYLOAD_DTYPES[entry.dtype], entry.data_offsets
        info = _info(name, dtype, entry.shape, start + min(first, len(payload)))
        size = math.prod(entry.shape) * width if len(entry.shape) <= 8 else None
        if end - first != size or start + end > len(payload):
            raise RequestError(f"The safetensors data for {name!r} is damaged or cut short.")
        bucket.append(info)
    return bucket
