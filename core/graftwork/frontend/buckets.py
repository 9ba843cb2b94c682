"""Describes a bucket of weights, and writes its bytes to a file for the step loop to map."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from graftwork.api import RequestError
from graftwork.frontend.intake.checks import convert, plain
from graftwork.transport.commands import TensorInfo

_ALIGNMENT = 64


@contextmanager
def staged_bucket(given: Any, directory: Path | None) -> Iterator[tuple[str, list[TensorInfo]]]:
    """A file that only this user can read, and what is in it. `given` is pairs or a mapping."""
    with ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(tempfile.NamedTemporaryFile(dir=directory))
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

    problem = RequestError("named_tensors must be (name, tensor) pairs, or a dict of tensors.")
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
