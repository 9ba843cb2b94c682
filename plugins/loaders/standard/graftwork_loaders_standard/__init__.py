"""The safetensors, pt and dummy checkpoint loaders."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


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
