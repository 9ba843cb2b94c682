"""`graftwork shard`: loads a model, and writes it as a `sharded_state` directory."""

from __future__ import annotations

import gc
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from safetensors import SafetensorError

from graftwork.api import Command, ConfigurationError, EngineError, LoadedModel, ModelContext
from graftwork_loaders_standard import ShardOptions
from graftwork_loaders_standard.config import GENERATION_CONFIG
from graftwork_loaders_standard.files import CONFIG
from graftwork_loaders_standard.sharded import MANIFEST, Manifest

if TYPE_CHECKING:
    from torch import Tensor

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class ShardCommand(Command):
    def check(self) -> list[str]:
        problems = []
        if not self.context.engine_options.get("model_path"):
            problems.append("Name the model with --model.")
        output = self._output
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            problems.append(f"{output} exists already. Remove it, or name another directory.")
        return problems

    def run(self) -> int:
        if problems := self.check():
            raise ConfigurationError("\n".join(problems))
        try:
            with _whole_or_nothing(self._output) as directory:
                manifest, count = self._write_rank(directory, 0)
                for rank in range(1, count):
                    gc.collect()  # A model's layers and context refer to each other.
                    manifest.ranks += self._write_rank(directory, rank)[0].ranks
                (directory / MANIFEST).write_bytes(msgspec.json.encode(manifest))
        except (OSError, SafetensorError) as error:
            raise EngineError(f"{self._output} can't be written: {error}") from error
        print(f"Wrote {self._output}. Serve it with --model.", file=sys.stderr)
        return 0

    def _write_rank(self, directory: Path, rank: int) -> tuple[Manifest, int]:
        """Its manifest, and how many ranks there are. One is in memory at a time."""
        options: ShardOptions = self.context.options
        with self.context.load_model(rank) as loaded:
            if not rank:
                if loaded.tokenizer:
                    loaded.tokenizer.save(directory)
                _write_configs(directory, loaded.context)
            folder = directory / f"rank-{rank}"
            parts = _write_parts(folder, loaded.context.weights, options.part_mb * 2**20)
            return _manifest(loaded, parts), loaded.prepared.tp_size * loaded.prepared.pp_size

    @property
    def _output(self) -> Path:
        return Path(self.context.options.output).expanduser().resolve()


@contextmanager
def _whole_or_nothing(output: Path) -> Iterator[Path]:
    """A directory to fill, which takes the place of `output` once all of it is on the disk."""
    draft = output.with_name(f".{output.name}.{secrets.token_hex(4)}.partial")
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in [*draft.rglob("*"), draft]:
            if path.is_file():  # safetensors leaves its files readable by their owner alone.
                path.chmod(draft.stat().st_mode & 0o666)
            _flush(path)
        draft.replace(output)
        _flush(output.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_configs(directory: Path, context: ModelContext) -> None:
    config = context.config
    files: dict[str, Mapping[str, Any]] = {
        CONFIG: {**config.values, "dtype": str(context.dtype).removeprefix("torch.")},
        GENERATION_CONFIG: {"eos_token_id": config.eos_token_ids, **config.sampling_defaults},
    }
    files |= {name: values for name in _PROCESSOR_FILES if (values := config.read_settings(name))}
    for name, values in files.items():
        (directory / name).write_text(json.dumps(values, indent=2) + "\n")


def _write_parts(folder: Path, weights: Mapping[str, Tensor], part_bytes: int) -> list[str]:
    import torch
    from safetensors.torch import save_file

    groups: list[list[str]] = []
    room = 0
    for name in sorted(weights):
        if not groups or weights[name].nbytes > room:
            groups.append([])
            room = part_bytes
        groups[-1].append(name)
        room -= weights[name].nbytes
    folder.mkdir()
    parts = [f"{folder.name}/part-{index:05}.safetensors" for index in range(len(groups))]
    for part, names in zip(parts, groups, strict=True):
        # Copies, as most weights are views of a larger tensor.
        copies = {
            name: weights[name].to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name in names
        }
        save_file(copies, folder.parent / part)
        del copies
    return parts


def _manifest(loaded: LoadedModel, parts: list[str]) -> Manifest:
    config, prepared = loaded.context.config, loaded.prepared
    return Manifest(
        ranks=[parts],
        pp_size=prepared.pp_size,
        model_impl=prepared.model_impl,
        quantization=prepared.quantization,
        quantization_options=dict(prepared.quantization_options),
        source_quantization=dict(config.quantization),
        source_tensors={name: (t.dtype, t.shape) for name, t in config.stored_tensors().items()},
        pooling=config.pooling() if loaded.context.is_embedding else None,
    )
