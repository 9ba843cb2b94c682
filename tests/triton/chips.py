"""GPUs that aren't here, as their makers describe them."""

from dataclasses import dataclass
from types import SimpleNamespace

from triton.backends.compiler import GPUTarget


@dataclass(frozen=True)
class Chip:
    target: GPUTarget
    processors: int
    shared_memory: int
    """Bytes that one program may use."""
    chains: bool = False
    """Has programmatic dependent launch."""
    multiplies_e4m3: bool = True
    stores_e4m3: bool = True

    def driver(self):
        facts = {"multiprocessor_count": self.processors, "max_shared_mem": self.shared_memory}
        return SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: self.target,
            utils=SimpleNamespace(get_device_properties=lambda index: facts),
        )


CHIPS = {
    "sm_80": Chip(
        GPUTarget("cuda", 80, 32), 108, 166_912, multiplies_e4m3=False, stores_e4m3=False
    ),
    "sm_89": Chip(GPUTarget("cuda", 89, 32), 128, 101_376),
    "sm_90": Chip(GPUTarget("cuda", 90, 32), 132, 232_448, chains=True),
    "sm_120": Chip(GPUTarget("cuda", 120, 32), 170, 101_376, chains=True),
    # Its matrix units take another e4m3, with a different bias and no negative zero.
    "gfx942": Chip(GPUTarget("hip", "gfx942", 64), 304, 65_536, multiplies_e4m3=False),
}
