"""Cuts a rank's part out of a matrix, plain or packed."""

from dataclasses import dataclass, replace

from torch import Tensor

from graftwork.api import ConfigurationError, Matrix, Packed, Packing
from graftwork.layers.shares import Share


@dataclass(frozen=True)
class Cut:
    """`matrix` describes the whole, as the checkpoint has it."""

    matrix: Matrix
    rows: Share
    inputs: Share
    experts: Share | None = None
    """For a stack."""

    @property
    def is_whole(self) -> bool:
        return self.shape == self.matrix.shape

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(share.size for share in (self.experts, self.rows, self.inputs) if share)

    def packing(self, whole: Packing) -> Packing:
        """That of the part. Refuses a cut that would break a group."""
        if self.inputs.is_whole:
            return whole
        [run], name = self.inputs.runs, self.matrix.name
        if whole.reordered:
            raise ConfigurationError(
                f"{name} is packed in the order of its activations, and so can't be split. Use "
                "tp_size=1, or a checkpoint made without desc_act."
            )
        by_row = whole.group == self.inputs.whole
        if len(run) % 32 or not (by_row or run.start % whole.group == run.stop % whole.group == 0):
            raise ConfigurationError(
                f"{name} is packed in groups of {whole.group} inputs, and this tp_size would cut "
                f"out {run.start} to {run.stop}, which is not whole groups and a multiple of 32. "
                "Choose another tp_size."
            )
        return replace(whole, group=len(run)) if by_row else whole

    def of_plain(self, weight: Tensor) -> Tensor:
        return self.inputs.take(self._own_rows(weight), -1)

    def of_packed(self, weight: Packed) -> Packed:
        weight = weight.map_rows(self._own_rows)
        if self.inputs.is_whole:
            return weight
        [run], group, bits = self.inputs.runs, weight.packing.group, weight.packing.bits
        groups = slice(run.start // group, -(-run.stop // group))
        return replace(
            weight,
            packing=self.packing(weight.packing),
            codes=weight.codes[..., run.start * bits // 8 : run.stop * bits // 8],
            scales=weight.scales[..., groups],
            offsets=None if weight.offsets is None else weight.offsets[..., groups],
        )

    def _own_rows(self, tensor: Tensor) -> Tensor:
        return self.rows.take(self.experts.take(tensor, 0) if self.experts else tensor, -2)
