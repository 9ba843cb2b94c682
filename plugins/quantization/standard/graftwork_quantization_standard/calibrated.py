"""The loader that ModelOpt's AWQ recipes select. It has a checkpoint calibrated once, and kept."""

from __future__ import annotations

import fcntl
import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from graftwork.api import ConfigurationError, Loader, ModelConfig, StoredTensor, WeightRequest
from graftwork_quantization_standard import AWQ_RECIPES

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger("graftwork")

_EDITION = 1
"""Raise it when `calibration.py` would give other weights."""
_WEIGHTS = "model.safetensors"
_LIBRARIES = ("modelopt", "transformers", "accelerate")
_INSTALL = "pip install 'nvidia-modelopt==0.49.*' transformers accelerate requests"


class CalibratedLoader(Loader):
    """A checkpoint that is already quantized passes through."""

    def has_weights(self) -> bool:
        return self._inner.has_weights()

    def config(self) -> ModelConfig:
        if self._original.quantization:
            return self._original
        if not self._original.architecture.endswith("ForCausalLM"):
            raise ConfigurationError(
                f"modelopt_quant={self._recipe} calibrates on text that the model writes, so it "
                f"can't take a {self._original.architecture}. Use fp8 or nvfp4, or serve a "
                "checkpoint that was quantized ahead of time."
            )
        if not all(map(find_spec, _LIBRARIES)):
            raise ConfigurationError(
                f"modelopt_quant={self._recipe} needs calibration by NVIDIA's ModelOpt. Run "
                f"`{_INSTALL}`, or serve a checkpoint that was quantized ahead of time."
            )
        settings = {"quant_method": "modelopt", "quant_algo": AWQ_RECIPES[self._recipe]}
        return replace(self._original, quantization=settings, stored_tensors=self._stored_tensors)

    def fingerprints(self) -> Mapping[str, str]:
        if self._original.quantization:
            return self._inner.fingerprints()
        # Machines may calibrate alike or not, and ranks must share one result.
        with self._export.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {"that calibration made": f"{self._export.parent.name}, with the hash {digest[:12]}"}

    def weights(self, request: WeightRequest) -> Iterator[tuple[str, Tensor]]:
        return self._inner.weights(request) if self._original.quantization else self._tensors()

    def _stored_tensors(self) -> Mapping[str, StoredTensor]:
        return {
            name: StoredTensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
            for name, tensor in self._tensors()
        }

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        path = self._export
        try:
            with safe_open(path, framework="pt") as file:
                for name in file.offset_keys():
                    yield name, file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise ConfigurationError(
                f"{path} is damaged: {error}. Remove its directory, to calibrate again."
            ) from error

    @cached_property
    def _inner(self) -> Loader:
        loaders: list[Loader] = [self.context.build(name) for name in ("safetensors", "pt")]
        return next((loader for loader in loaders if loader.has_weights()), loaders[0])

    @cached_property
    def _original(self) -> ModelConfig:
        return self._inner.config()

    @property
    def _recipe(self) -> str:
        if (recipe := self.context.options.modelopt_quant) not in AWQ_RECIPES:
            raise ConfigurationError(
                f"load_format=modelopt needs a modelopt_quant of {', '.join(AWQ_RECIPES)}."
            )
        return str(recipe)

    @cached_property
    def _export(self) -> Path:
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(cache, "graftwork", "modelopt", self._recipe)
        directory = folder / self._key()
        try:
            if not directory.exists():
                folder.mkdir(parents=True, exist_ok=True)
                with directory.with_suffix(".lock").open("w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)  # One rank calibrates, and the others wait.
                    if not directory.exists():
                        self._calibrate(directory)
        except OSError as error:
            raise ConfigurationError(
                f"The calibrated weights can't be kept in {folder}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a writable directory."
            ) from error
        return directory / _WEIGHTS

    def _key(self) -> str:
        """Of every byte, as fingerprints may miss an edit and so bring back the older weights."""
        import torch

        values = {k: v for k, v in self._original.values.items() if not k.startswith("_")}
        digest = hashlib.sha256(json.dumps([_EDITION, values], default=str).encode())
        request = WeightRequest(shapes={}, dtype=torch.float32, device=torch.device("cpu"))
        for name, tensor in self._inner.weights(request):
            digest.update(name.encode())
            digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:24]

    def _calibrate(self, directory: Path) -> None:
        """In a child, which gives all its memory back and keeps ModelOpt's patches to itself."""
        source, log = self.context.source, directory.with_suffix(".log")
        unfinished = directory.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        job = {
            "path": os.path.expanduser(source.path),
            "hub": {
                "revision": source.revision,
                "cache_dir": source.download_dir and os.path.expanduser(source.download_dir),
                "trust_remote_code": source.trust_remote_code,
            },
            "overrides": dict(self.context.config_overrides),
            "recipe": self._recipe,
            "output": str(unfinished),
        }
        logger.info("Calibrating %s as %s, once. %s follows it.", source.path, self._recipe, log)
        command = [sys.executable, "-P", "-m", f"{__package__}.calibration", json.dumps(job)]
        with log.open("w") as output:
            # The child ends when this pipe does, so that it can't outlive a killed engine.
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
            with child.stdin or output:
                status = child.wait()
        if status:
            shutil.rmtree(unfinished, ignore_errors=True)
            *_, last = ["", *log.read_text(errors="replace").strip().splitlines()]
            cause = last if status > 0 else f"it got signal {-status}, perhaps for want of memory"
            raise ConfigurationError(
                f"ModelOpt failed to calibrate {source.path} as {self._recipe}: {cause} (see {log})"
            )
        unfinished.rename(directory)
        logger.info("%s is now a checkpoint that needs neither the option nor ModelOpt.", directory)
        if any(".experts." in name for name in self._original.stored_tensors()):
            logger.warning("ModelOpt's AWQ leaves out routed experts, so they are only rounded.")
