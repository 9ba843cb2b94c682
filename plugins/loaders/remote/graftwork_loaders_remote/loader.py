"""The `layered` and `sharded_state` loaders, with their files at a URL."""

import logging
from dataclasses import replace

from graftwork.api import ConfigurationError, Loader, LoaderContext, ModelConfig
from graftwork_loaders_remote.mirror import Mirror
from graftwork_loaders_remote.store import Store
from graftwork_loaders_standard.files import changed
from graftwork_loaders_standard.layered import LayeredLoader
from graftwork_loaders_standard.ranges import Shard
from graftwork_loaders_standard.sharded import MANIFEST, ShardedStateLoader

logger = logging.getLogger("graftwork")


def open_remote(context: LoaderContext) -> Loader:
    source, mirror = context.source, Mirror(Store(context.source, context.options))
    for name in ("revision", "download_dir", "trust_remote_code"):
        if getattr(source, name):
            logger.warning("%s has no effect on the URL %s.", name, source.path)
    return (_RemoteState if mirror.has(MANIFEST) else _Remote)(context, mirror)


class _Remote(LayeredLoader):
    def __init__(self, context: LoaderContext, mirror: Mirror) -> None:
        super().__init__(context)
        self.files = self._mirror = mirror

    def config(self) -> ModelConfig:
        naming_the_url = self._mirror.naming_the_url
        with naming_the_url():
            config = super().config()
        source = replace(self.context.source, trust_remote_code=False)
        return replace(
            config,
            source=source,
            pooling=naming_the_url()(config.pooling),
            read_settings=naming_the_url()(config.read_settings),
        )

    def shard_names(self) -> list[str]:
        with self._mirror.naming_the_url():
            return super().shard_names()

    def open_shard(self, name: str) -> Shard:
        return _RemoteShard(self._mirror.store, name)


class _RemoteState(ShardedStateLoader, _Remote):
    def config(self) -> ModelConfig:
        with self._mirror.naming_the_url():
            return super().config()


class _RemoteShard(Shard):
    def __init__(self, store: Store, name: str) -> None:
        self.name, self._store, self._file = f"{store.url}/{name}", store, name
        self._version = size, _ = store.version(name)
        if size is None:
            raise ConfigurationError(f"The server tells no Content-Length for {self.name}.")
        self.size = size

    def read(self, start: int, end: int) -> bytes:
        return self._store.read_range(self._file, start, end)

    def check_unchanged(self) -> None:
        if self._store.version(self._file) != self._version:
            raise changed(self.name)
