"""The loaders for directories and the Hub, and `graftwork shard`."""

from collections.abc import Iterator
from dataclasses import dataclass

from graftwork.api import CommandProvider, Provider, hookimpl, option


@dataclass(frozen=True)
class ShardOptions:
    """The sharded state."""

    output: str = option("", "The directory to create.")
    part_mb: int = option(1024, "MiB in a file, unless one tensor is larger.", minimum=1)


@hookimpl
def graftwork_loaders() -> Iterator[Provider]:
    yield Provider(
        "safetensors",
        f"{__name__}.loaders:SafetensorsLoader",
        summary="model.safetensors or its shards, from a directory or the Hub",
    )
    yield Provider(
        "pt",
        f"{__name__}.loaders:TorchLoader",
        summary="pytorch_model.bin or its shards, from a directory or the Hub",
    )
    yield Provider(
        "dummy",
        f"{__name__}.loaders:DummyLoader",
        summary="Random weights for any config.json, to measure speed and memory",
    )
    yield Provider(
        "layered",
        f"{__name__}.layered:LayeredLoader",
        summary="safetensors read one module after another, without mapping the files",
    )
    yield Provider(
        "sharded_state",
        f"{__name__}.sharded:ShardedStateLoader",
        summary="Weights as the model holds them, written by `graftwork shard`",
    )


@hookimpl
def graftwork_commands() -> Iterator[Provider]:
    yield CommandProvider(
        "shard",
        f"{__name__}.shard_command:ShardCommand",
        summary="Save a model as it is loaded, quantized or not, for the sharded_state loader.",
        options=ShardOptions,
        positionals=("output",),
    )
