"""Random numbers without state: the SplitMix64 sequence, which can be entered at any step."""

from torch import Tensor

# Torch has only signed 64-bit arithmetic, which wraps to the same bits.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64


def uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """A float64 in [0, 1) for each int64 seed and its position."""
    bits = _mix(_mix(seeds) + (positions.long() + 1) * _STEP)
    return _shift_right(bits, 11).double() * 2.0**-53


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ _shift_right(bits, 27)) * _SECOND_MULTIPLIER
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """Fills with zeros, where `>>` would repeat the sign."""
    return (bits >> count) & ((1 << (64 - count)) - 1)
