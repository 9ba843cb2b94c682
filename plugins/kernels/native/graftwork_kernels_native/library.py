"""Loads the compiled kernels, and runs ops or adds them to the step that is being recorded."""

import ctypes
import logging
from collections.abc import Sequence
from ctypes import Structure, addressof, c_int64, c_void_p
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from graftwork.api import ConfigurationError, Platform
from graftwork_hardware_cpu.platform import CpuPlatform
from graftwork_hardware_host.directories import user_cache
from graftwork_kernels_native import NativeOptions, compiler

logger = logging.getLogger("graftwork")


class Library:
    def __init__(self, platform: Platform, options: NativeOptions) -> None:
        if not isinstance(platform, CpuPlatform):
            raise ConfigurationError("The native kernels run only with device=cpu.")
        available = compiler.instruction_sets()
        wanted = options.cpu_instructions
        self.instructions = available[0] if wanted == "auto" else wanted
        if self.instructions not in available:
            raise ConfigurationError(
                f"This processor or its compiler lacks cpu_instructions={wanted}. Choose one of: "
                f"{', '.join(available)}."
            )
        self._run = _load(self.instructions, platform.context.cache_dir)
        self._fork = _torch_threads()
        self._recorder = platform.tape_recorder

    def ask_for_recording(self) -> None:
        """It pays only if most ops are ours: PyTorch's replay more slowly than they run."""
        self._recorder.pays = True

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        tape = self._recorder.tape
        return tape.empty(shape, dtype) if tape else torch.empty(shape, dtype=dtype)

    def address(self, tensor: Tensor | None) -> int | None:
        """For an op. The caller holds the tensor until `launch` returns."""
        if tensor is None:
            return None
        if tape := self._recorder.tape:
            tape.keep(tensor)
        return tensor.data_ptr()

    def launch(self, op: Structure) -> None:
        if not (tape := self._recorder.tape):
            self.run(ctypes.byref(c_void_p(addressof(op))), 1)
            return
        last = tape.calls[-1] if tape.calls else None
        if isinstance(last, _Program) and last.library.instructions == self.instructions:
            last.ops.append(op)
        else:
            tape.calls.append(_Program(self, op))

    def run(self, addresses: Any, count: int) -> None:
        self._run(addresses, count, self._fork, torch.get_num_threads())


class _Program:
    """Ops that follow each other in a recording, and so run in one call."""

    def __init__(self, library: Library, first: Structure) -> None:
        self.library = library
        self.ops = [first]
        self._addresses: Sequence[Any] | ctypes.Array[c_void_p] = ()

    def __call__(self) -> None:
        if not self._addresses:
            self._addresses = (c_void_p * len(self.ops))(*map(addressof, self.ops))
        self.library.run(self._addresses, len(self.ops))


@cache
def _load(instructions: str, cache_dir: Path | None) -> Any:
    try:
        file = compiler.build(instructions, (cache_dir or user_cache()) / "native")
        library = ctypes.CDLL(str(file))
    except (OSError, RuntimeError) as error:
        logger.warning("The native kernels can't be kept for next time: %s. Set cache_dir.", error)
        library = _load_unkept(instructions)
    run = library.graftwork_run
    run.argtypes, run.restype = [c_void_p, c_int64, c_void_p, c_int64], None
    return run


def _load_unkept(instructions: str) -> ctypes.CDLL:
    try:
        with TemporaryDirectory() as directory:
            return ctypes.CDLL(str(compiler.build(instructions, Path(directory))))
    except OSError as error:
        raise ConfigurationError(
            f"The native kernels can't be loaded: {error}. Set cache_dir to a writable directory "
            "from which code may run."
        ) from error


@cache
def _torch_threads() -> c_void_p | None:
    """The way into torch's own OpenMP team. A second team would spin against it for the cores."""
    if fork := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
        return ctypes.cast(fork, c_void_p)
    logger.warning("This build of torch has no OpenMP, so the native kernels use one thread.")
    return None
