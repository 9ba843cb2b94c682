"""Fetches a URL from where the operator allows, within limits on bytes and time."""

import http.client
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from graftwork.api import RequestError
from graftwork_models_vision.options import ImageOptions

MAX_REDIRECTS = 5

_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "graftwork", "Accept": "image/*"}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Downloader:
    """Each hop is resolved once, and connected to an address that has been checked. No proxy."""

    def __init__(self, options: ImageOptions) -> None:
        self._options = options
        self._hosts = {host.lower().strip("[].") for host in options.allowed_media_domains}

    def fetch(self, url: str, max_bytes: int, deadline: float) -> bytes:
        """Reads one byte past `max_bytes` at most. `deadline` is by `time.monotonic`."""
        if not self._hosts:
            raise RequestError(
                "is a URL, and this engine fetches none. Send the image itself, as a data URL, or "
                "start the engine with allowed_media_domains."
            )
        try:
            for _ in range(MAX_REDIRECTS + 1):
                with self._get(urlsplit(url), deadline) as response:
                    if response.status == 200:
                        return _read(response, max_bytes)
                    location = response.getheader("Location")
                    if response.status not in _REDIRECTS or not location:
                        raise RequestError(f"can't be fetched: the status was {response.status}.")
                url = urljoin(url, location)
        except RequestError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            if time.monotonic() >= deadline:
                limit = f"media_url_timeout ({self._options.media_url_timeout:g} s)"
                raise RequestError(f"was not fetched within {limit}. Send it as data.") from None
            # Only the error's kind, as its text may repeat what the other server said.
            raise RequestError(
                f"can't be fetched ({type(error).__name__}). Check its URL."
            ) from None
        raise RequestError(f"is redirected more than {MAX_REDIRECTS} times. Give its last URL.")

    @contextmanager
    def _get(self, url: SplitResult, deadline: float) -> Iterator[http.client.HTTPResponse]:
        if url.scheme not in _PORTS or not url.hostname or "@" in url.netloc:
            raise RequestError("must be at an http or https URL with a host and no user name.")
        host, port = url.hostname.rstrip("."), url.port or _PORTS[url.scheme]
        if self._hosts.isdisjoint((host, "*")):
            raise RequestError(f"is at {host[:80]!r}, which is not in allowed_media_domains.")
        connection = http.client.HTTPConnection(host, port)
        connection.default_port = _PORTS[url.scheme]
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        with self._connect(host, port, deadline) as raw, _cut_off(raw, deadline):
            is_secure = url.scheme == "https"
            connection.sock = self._tls.wrap_socket(raw, server_hostname=host) if is_secure else raw
            with closing(connection):
                connection.request("GET", quote(target, "%/:=&?+!$,;'@()*[]"), headers=_HEADERS)
                with connection.getresponse() as response:
                    yield response

    def _connect(self, host: str, port: int, deadline: float) -> socket.socket:
        addresses = [*filter(self._may_reach, _resolve(host, port, deadline))]
        if not addresses:
            raise RequestError(
                f"is at {host[:80]!r}, which has no public address. The operator can list the "
                "address in allowed_media_domains, or set allow_private_media_hosts."
            )
        for address in addresses[:-1]:
            with suppress(OSError):
                return socket.create_connection((address, port), _left(deadline) / 2)
        return socket.create_connection((addresses[-1], port), _left(deadline))

    def _may_reach(self, address: str) -> bool:
        is_named = self._options.allow_private_media_hosts or address in self._hosts
        return is_named or is_public(address)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address.is_site_local:
            return False
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _resolve(host: str, port: int, deadline: float) -> list[str]:
    """The resolver has no timeout and can't be interrupted, so a late one is left to its thread."""
    seconds = _left(deadline)
    addresses: Future[list[str]] = Future()

    def ask() -> None:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            addresses.set_result([str(info[4][0]) for info in found])
        except Exception as error:
            addresses.set_exception(error)

    threading.Thread(target=ask, name="graftwork-resolver", daemon=True).start()
    return addresses.result(seconds)


def _read(response: http.client.HTTPResponse, max_bytes: int) -> bytes:
    if (response.length or 0) > max_bytes:
        raise too_large(max_bytes)
    return response.read(max_bytes + 1)


def too_large(max_bytes: int) -> RequestError:
    return RequestError(
        f"is over {max_bytes >> 20} MiB. Shrink it, or raise media_url_max_file_size_mb."
    )


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


@contextmanager
def _cut_off(connection: socket.socket, deadline: float) -> Iterator[None]:
    """A socket's own timeout starts anew with each byte, so a slow drip would never reach it."""

    def cut() -> None:
        with suppress(OSError):
            twin.shutdown(socket.SHUT_RDWR)

    connection.settimeout(None)
    with connection.dup() as twin:  # TLS takes the original over.
        timer = threading.Timer(_left(deadline), cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
    _left(deadline)  # A body that was cut off looks like one that has ended.
