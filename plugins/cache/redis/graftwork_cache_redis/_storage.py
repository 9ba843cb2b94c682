"""One Redis string for each page. The server's own `maxmemory` policy bounds them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, takewhile
from typing import Annotated, Any
from urllib.parse import parse_qs, urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from graftwork.api import ConfigurationError, PageStorage, StorageContext

_PASSWORD = "GRAFTWORK_REDIS_PASSWORD"


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    prefix: Annotated[str, msgspec.Meta(pattern=r"^[\w:.-]+$")] = "graftwork:kv:"
    ttl_seconds: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 2.0


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise OSError(f"Redis: {error}") from error


class RedisStorage(PageStorage):
    """It connects on first use, so a server starts whether or not Redis is up."""

    def __init__(self, context: StorageContext) -> None:
        super().__init__(context)
        try:
            self._settings = settings = msgspec.convert(context.settings, _Settings)
            address = urlsplit(settings.url)
            if address.password or "password" in parse_qs(address.query):
                raise ValueError(f"options are shown, so put the password in {_PASSWORD}")
            self._client: Any = redis.Redis.from_url(
                settings.url,
                password=os.environ.get(_PASSWORD),
                socket_timeout=settings.timeout_seconds,
                socket_connect_timeout=settings.timeout_seconds,
                retry=Retry(NoBackoff(), 1),  # For a connection that was closed while idle.
            )
            self._client.connection_pool.make_connection()  # Checks the URL's query, offline.
        except (msgspec.ValidationError, TypeError, ValueError) as error:
            raise ConfigurationError(
                "The redis storage needs the setting url, as in redis://host:6379/0, and takes "
                f"prefix, ttl_seconds and timeout_seconds: {error}"
            ) from None

    def count(self, keys: Sequence[str]) -> int:
        with _as_os_error(), self._client.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.exists(self._settings.prefix + key)
            return len(list(takewhile(bool, pipeline.execute())))

    def read(self, key: str) -> bytes | None:
        with _as_os_error():
            value: bytes | None = self._client.get(self._settings.prefix + key)
        return value

    def write(self, key: str, value: bytes) -> None:
        with _as_os_error():
            self._client.set(self._settings.prefix + key, value, ex=self._settings.ttl_seconds)

    def clear(self) -> None:
        with _as_os_error():
            keys = self._client.scan_iter(self._settings.prefix + "[0-9a-f]" * 64, count=1000)
            while batch := list(islice(keys, 1000)):
                self._client.unlink(*batch)

    def close(self) -> None:
        self._client.close()
