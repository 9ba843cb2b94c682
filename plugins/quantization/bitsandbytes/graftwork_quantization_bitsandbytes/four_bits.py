"""nf4 and fp4: codes that index a table, scaled in blocks that run on from row to row."""

import math
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from graftwork.api import ConfigurationError, Matrix, Packed, Packing

_NF4 = (
    -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)  # fmt: skip
_FP4 = tuple(sign * value / 12 for sign in (1, -1) for value in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
TABLES = {"nf4": _NF4, "fp4": _FP4}
USUAL_BLOCK = 64
_WEIGHTS_AT_ONCE = 2**20


class _State(msgspec.Struct):
    shape: tuple[int, ...]
    blocksize: int
    nested_blocksize: int = 0
    nested_offset: float = 0.0


@dataclass(frozen=True)
class FourBits:
    matrix: Matrix
    kind: str
    block: int
    scale_dtype: torch.dtype

    @property
    def packing(self) -> Packing:
        # Such a group lies in one block and in one row.
        group = math.gcd(self.block, self.matrix.shape[-1])
        table = TABLES[self.kind]
        return Packing(codes="table", table=table, group=group, scale_dtype=self.scale_dtype)

    def read(
        self, codes: Tensor, state: Tensor, table: Tensor, absmax: Tensor, *nested: Tensor
    ) -> Packed | Tensor:
        """With double quantization, `nested` is the scales' own table and their scales."""
        settings = self._parse(state, table)
        if nested:
            own_table, own_absmax = nested
            if len(own_absmax) * settings.nested_blocksize < len(absmax):
                raise self._refusal("has a nested_absmax that doesn't cover its blocks")
            factors = own_absmax[torch.arange(len(absmax)) // settings.nested_blocksize]
            absmax = own_table[absmax.int()] * factors + settings.nested_offset
        codes = codes.flatten().view(torch.uint8)  # bnb_4bit_quant_storage may be any dtype.
        if self.matrix.shape[-1] % 2:  # Rows share bytes.
            count = math.prod(self.matrix.shape)
            values = table[torch.stack([codes >> 4, codes & 15], dim=1).flatten().int()]
            weight = values[:count] * absmax.repeat_interleave(self.block)[:count]
            return weight.view(self.matrix.shape)
        swapped = torch.empty_like(codes)
        for start in range(0, len(codes), _WEIGHTS_AT_ONCE):
            part = slice(start, start + _WEIGHTS_AT_ONCE)
            swapped[part] = codes[part] >> 4 | codes[part] << 4
        return self._packed(swapped, absmax)

    def pack(self, weight: Tensor) -> Packed:
        table = torch.tensor(TABLES[self.kind], device=weight.device)
        bounds = (table[:-1] + table[1:]) / 2
        flat = (weight.mT if self.matrix.transposed else weight).flatten()
        codes = flat.new_empty(len(flat) // 2, dtype=torch.uint8)
        absmax = flat.new_empty(math.ceil(len(flat) / self.block), dtype=torch.float32)
        for start in range(0, len(flat), _WEIGHTS_AT_ONCE):
            part = flat[start : start + _WEIGHTS_AT_ONCE].float()
            blocks = torch.cat([part, part.new_zeros(-len(part) % self.block)]).view(-1, self.block)
            largest = blocks.abs().amax(dim=1)
            scaled = blocks * largest.clamp(min=1e-30).reciprocal()[:, None]
            wide = torch.bucketize(scaled.flatten()[: len(part)], bounds, out_int32=True)
            codes[start // 2 :][: len(part) // 2] = wide[0::2] | wide[1::2] << 4
            absmax[start // self.block :][: len(largest)] = largest
        return self._packed(codes, absmax)

    def _packed(self, codes: Tensor, absmax: Tensor) -> Packed:
        packing, shape = self.packing, self.matrix.shape
        scales = absmax.to(self.scale_dtype).repeat_interleave(self.block // packing.group)
        scales = scales[: math.prod(shape) // packing.group]
        return Packed(packing, codes.view(*shape[:-1], -1), scales.view(*shape[:-1], -1))

    def _parse(self, state: Tensor, table: Tensor) -> _State:
        try:
            settings = msgspec.json.decode(bytes(state.tolist()), type=_State)
        except (msgspec.DecodeError, TypeError, ValueError) as error:
            raise self._refusal(f"has a quant_state that can't be read: {error}") from None
        if settings.shape != self.matrix.shape:
            raise self._refusal(
                f"has the shape {settings.shape}, but the config implies {self.matrix.shape}"
            )
        if settings.blocksize != self.block and self.block < math.prod(self.matrix.shape):
            raise self._refusal(f"has an absmax that doesn't fit blocks of {settings.blocksize}")
        if not torch.allclose(table.float().cpu(), torch.tensor(TABLES[self.kind]), atol=4e-3):
            raise self._refusal(f"has a quant_map that is not {self.kind}'s")
        return settings

    def _refusal(self, problem: str) -> ConfigurationError:
        return ConfigurationError(
            f"{self.matrix.name} {problem}. Check that the download is whole, and that the "
            "weights and the config come from the same model."
        )
