"""The files under a URL. Failed reads are retried, and no message holds the URL's credentials."""

import logging
import re
import time
from base64 import b64encode
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote

import aiohttp
import fsspec

from graftwork.api import ConfigurationError, Source
from graftwork_loaders_remote import RemoteOptions, is_url

logger = logging.getLogger("graftwork")

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30


class AbsentError(ConfigurationError):
    """The file is missing or denied. Without the right to list, S3 reports one as the other."""


class _RefusedError(Exception):
    """Asking again wouldn't help."""


class Store:
    def __init__(self, source: Source, options: RemoteOptions) -> None:
        if not is_url(source.path):
            raise ConfigurationError(
                f"{source.path} is not a URL, such as s3://bucket/model. Leave load_format unset."
            )
        self.url = source.path.rstrip("/")
        self._retries = options.remote_retries
        scheme, _, place = source.path.partition("://")
        self._is_http = scheme in ("http", "https")
        # What `path` lacks of the whole URL is the login before it and the query after it.
        whole = (source.secret_url or source.path).removeprefix(f"{scheme}://")
        login, _, query = (
            ("", "", whole.removeprefix(place))
            if whole == place or whole.startswith(f"{place}?")
            else whole.partition(f"@{place}")
        )
        user, _, password = map(unquote, login.partition(":"))
        parameters = parse_qsl(query.removeprefix("?"), keep_blank_values=True)
        self._secrets = [login, query, user, password, *(value for _, value in parameters)]
        timeout = options.remote_timeout
        url, settings = self.url, {}
        if self._is_http:
            settings = _http_settings(user, password, parameters, timeout)
        elif scheme in ("s3", "s3a") and not parameters:
            settings = _s3_settings(user, password, timeout)
        elif parameters:
            raise ConfigurationError(f"{self.url} has a query, which only HTTP takes. Remove it.")
        elif login:
            url = f"{scheme}://{login}@{place}"
        try:
            self._system, root = fsspec.url_to_fs(url, skip_instance_cache=True, **settings)
        except Exception as error:
            raise ConfigurationError(f"{self.url} can't be opened: {self._why(error)}.") from None
        self._root = root.rstrip("/")

    def version(self, name: str) -> tuple[int | None, object]:
        """A file's size if the server tells it, and something that changes with its contents."""
        facts = self._retry(name, lambda: self._system.info(self._path(name)))
        return facts["size"], facts.get("ETag") or facts.get("etag") or facts.get("mtime")

    def read(self, name: str) -> bytes:
        return self._retry(name, lambda: bytes(self._system.cat_file(self._path(name))))

    def read_range(self, name: str, start: int, end: int) -> bytes:
        def read() -> bytes:
            data: bytes = self._system.cat_file(self._path(name), start=start, end=end)
            if len(data) != end - start:
                raise OSError(f"{len(data)} of {end - start} bytes came")
            return data

        return self._retry(name, read) if start < end else b""

    def _path(self, name: str) -> str:
        return f"{self._root}/{quote(name) if self._is_http else name}"

    def _retry(self, name: str, read: Callable[[], T]) -> T:
        where, pause = f"{self.url}/{name}", FIRST_PAUSE_SECONDS
        for tries_left in reversed(range(self._retries + 1)):
            try:
                return read()
            except Exception as error:
                # fsspec reports whatever goes wrong in HTTP's `info` as a missing file.
                is_wrapped = self._is_http and isinstance(error, FileNotFoundError)
                cause = error.__cause__ or error if is_wrapped else error
            # Raised from here, these don't carry the libraries' errors, which may quote the URL.
            if isinstance(cause, FileNotFoundError):
                raise AbsentError(f"{where} is missing. Check the URL, or upload the file.")
            if isinstance(cause, PermissionError):
                raise AbsentError(
                    f"{where} is missing, or access to it is denied ({self._why(cause)}). "
                    "Check the URL and the credentials."
                )
            if isinstance(cause, _RefusedError):
                raise ConfigurationError(f"{where} can't be read: {cause}.")
            if tries_left:
                logger.warning("Reading %s failed, and is retried: %s", where, self._why(cause))
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise ConfigurationError(
            f"{where} can't be read, after {self._retries} retries: {self._why(cause)}. "
            "Check the server and the network, or raise remote_retries or remote_timeout."
        )

    def _why(self, error: BaseException) -> str:
        # A query may have been encoded anew, so all of it goes.
        text = re.sub(r"\?[^\s'\"]+", "", str(error)).rstrip(".")
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "...") if len(secret) > 3 else text
        return text or type(error).__name__


def _http_settings(
    user: str, password: str, parameters: list[tuple[str, str]], timeout: float
) -> dict[str, Any]:
    # Ranges count the bytes as they are stored.
    headers = {"Accept-Encoding": "identity"}
    if user or password:
        headers["Authorization"] = f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"
    client = {
        "timeout": aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
        "raise_for_status": _check_response,
        "trust_env": True,
    }
    return {"client_kwargs": client, "headers": headers, "params": parameters}


def _s3_settings(key: str, secret: str, timeout: float) -> dict[str, Any]:
    return {
        "key": key or None,
        "secret": secret or None,
        "use_listings_cache": False,
        "config_kwargs": {"connect_timeout": timeout, "read_timeout": timeout},
    }


async def _check_response(response: aiohttp.ClientResponse) -> None:
    """Before the body is read, since a server without ranges would send a whole shard."""
    status = response.status
    error: Exception | None = None
    if status == 200 and "Range" in response.request_info.headers:
        error = _RefusedError("the server ignores Range headers. Use one that honours them")
    elif status in (404, 410):
        error = FileNotFoundError()
    elif status in (401, 403):
        error = PermissionError(f"HTTP {status}")
    elif status >= 400:
        may_pass = status >= 500 or status in (408, 429)
        error = (OSError if may_pass else _RefusedError)(f"HTTP {status}")
    if error:
        response.close()
        raise error
