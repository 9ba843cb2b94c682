"""Parses a GGUF file's header, and maps its tensors.

The `gguf` library makes arrays for each string, and so takes many seconds over a vocabulary.
"""

import math
import mmap
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from graftwork.api import ConfigurationError
from graftwork_loaders_gguf.paths import MAGIC
from graftwork_loaders_standard.files import unreadable


class TensorType(NamedTuple):
    name: str
    """A torch dtype's, or GGUF's own for a quantized type."""
    block_weights: int
    block_bytes: int


TYPES = {
    0: TensorType("float32", 1, 4),
    1: TensorType("float16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    20: TensorType("IQ4_NL", 32, 18),
    23: TensorType("IQ4_XS", 256, 136),
    30: TensorType("bfloat16", 1, 2),
    39: TensorType("MXFP4", 32, 17),
}
_REFUSED_TYPES = {
    9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S",
    22: "IQ2_S", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 34: "TQ1_0",
    35: "TQ2_0", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class RawTensor:
    type: TensorType
    shape: tuple[int, ...]
    """In weights, and in torch's order."""
    data: memoryview

    @property
    def is_quantized(self) -> bool:
        return self.type.block_weights > 1


@dataclass(frozen=True)
class File:
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, RawTensor]


def read_file(path: Path) -> File:
    try:
        with path.open("rb") as file:
            # torch wants a buffer that it could write to.
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return _Parser(path, data).file()
    except (struct.error, OverflowError, RecursionError) as error:
        raise unreadable(path, ValueError("its header does not end")) from error
    except ConfigurationError:
        raise
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, len(MAGIC)

    def file(self) -> File:
        if self._data[: len(MAGIC)] != MAGIC:
            raise ValueError("it does not start like a GGUF file")
        if (version := self._number("I")) not in (2, 3):
            raise ConfigurationError(
                f"{self._path} is of GGUF version {version}, or is big-endian. "
                "Use a little-endian file of version 2 or 3."
            )
        num_tensors, num_keys = self._numbers("Q", 2)
        metadata = {self._string(): self._values(self._number("I"), 1)[0] for _ in range(num_keys)}
        entries = [self._entry() for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0 or alignment % 8:
            raise ValueError(f"its general.alignment is {alignment!r}")
        body = memoryview(self._data)[self._at + -self._at % alignment :]
        tensors = {entry[0]: self._tensor(body, *entry) for entry in entries}
        if len(tensors) < len(entries):
            raise ValueError("two of its tensors have the same name")
        return File(self._path, metadata, tensors)

    def _entry(self) -> tuple[str, list[int], int, int]:
        name, shape = self._string(), self._numbers("Q", self._number("I"))[::-1]
        if not 1 <= len(shape) <= 4 or not all(shape):
            raise ValueError("a tensor's shape makes no sense")
        return name, shape, self._number("I"), self._number("Q")

    def _tensor(
        self, body: memoryview, name: str, shape: list[int], type_id: int, start: int
    ) -> RawTensor:
        if not (kind := TYPES.get(type_id)):
            raise ConfigurationError(
                f"{name} in {self._path} is of the type {_REFUSED_TYPES.get(type_id, type_id)}, "
                "which is not supported. Use another file of this model, such as its Q4_K_M, "
                "IQ4_XS or Q8_0."
            )
        if shape[-1] % kind.block_weights:
            raise ValueError(f"the rows of {name} are not whole {kind.name} blocks")
        end = start + math.prod(shape) // kind.block_weights * kind.block_bytes
        if end > len(body):
            raise ValueError(f"it ends before the tensor {name} does")
        return RawTensor(kind, tuple(shape), body[start:end])

    def _values(self, type_id: int, count: int) -> list[Any]:
        if type_id == _STRING:
            return self._strings(count)
        if type_id == _ARRAY:
            return [self._values(self._number("I"), self._number("Q")) for _ in range(count)]
        if type_id not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {type_id}")
        return self._numbers(_NUMBERS[type_id], count)

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        numbers = struct.unpack_from(layout, self._data, self._at)
        self._at += struct.calcsize(layout)
        return list(numbers)

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        data, end, size, strings = self._data, self._at, len(self._data), []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > size:
                raise ValueError("its header does not end")
            strings.append(data[start:end].decode(errors="replace"))
        self._at = end
        return strings
