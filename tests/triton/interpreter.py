"""Mends Triton's interpreter where it differs from a GPU.

Its 8-bit floats lose the carry when a value rounds up. Its products come from NumPy's BLAS, in
which a row's rounding may depend on the row's place.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_TYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}
_convert = interpreter._convert_float
_dot = interpreter.InterpreterBuilder.create_dot


def _convert_as_torch_does(data, source, target, rounding_mode):
    if not (source in _TYPES and target in _TYPES and (source.is_fp8() or target.is_fp8())):
        return _convert(data, source, target, rounding_mode)
    values = torch.frombuffer(bytearray(data.tobytes()), dtype=_TYPES[source])
    converted = values.float().to(_TYPES[target]).view(torch.uint8).numpy()
    return converted.view(np.dtype(f"uint{target.primitive_bitwidth}")).reshape(data.shape)


def _dot_rounded_once(builder, a, b, sums, *settings):
    if sums.dtype.scalar != tl.float32:
        return _dot(builder, a, b, sums, *settings)
    wide = interpreter.TensorHandle(sums.data.astype(np.float64), tl.float64)
    result = _dot(builder, a, b, wide, *settings)
    return interpreter.TensorHandle(result.data.astype(np.float32), tl.float32)


def mend():
    interpreter.InterpreterBuilder.create_dot = _dot_rounded_once
    interpreter._convert_float = _convert_as_torch_does
