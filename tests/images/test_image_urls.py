"""Fetching. Every URL here leads to a server that the test itself runs on loopback."""

import contextlib
import socket
import threading
import time

import numpy as np
import pytest

from graftwork.api import RequestError
from graftwork_models_vision.download import is_public
from graftwork_models_vision.options import ImageOptions
from graftwork_models_vision.reading import ImageReader
from tests.support.loopback import QuietHandler, serving
from tests.support.vision import picture, saved

CAT = picture(0)
HERE = "127.0.0.1"


class Handler(QuietHandler):
    def do_GET(self):
        self.server.hits.append((self.headers["Host"], self.path))
        name, _, query = self.path[1:].partition("?")
        with contextlib.suppress(ConnectionError):
            if name in ("go", "loop"):
                self._send(f"302 Found\r\nLocation: {query or '/loop'}\r\n\r\n")
            elif name == "missing":
                self._send("404 Not Found\r\n\r\n")
            elif name == "announced":
                self._send(f"200 OK\r\nContent-Length: {2**30}\r\n\r\n")
            elif name == "endless":
                self._send("200 OK\r\n\r\n")
                while True:
                    self.wfile.write(bytes(2**16))
            elif name == "drip":
                self._send("200 OK\r\n\r\n" if query == "body" else "200 OK\r\nSlow: ")
                for _ in range(1000):
                    self.wfile.write(b"x")
                    time.sleep(0.01)
            else:
                self._send("200 OK\r\n\r\n", saved(CAT))

    def _send(self, head, body=b""):
        self.wfile.write(f"HTTP/1.0 {head}".encode() + body)


@pytest.fixture
def host():
    with serving(Handler, HERE, hits=[]) as server:
        yield server


def fetch(url, *domains, **options):
    reader = ImageReader(ImageOptions(allowed_media_domains=domains, **options))
    [pixels] = reader.read([url], False, np.asarray)
    np.testing.assert_array_equal(pixels, CAT)


@pytest.mark.parametrize(
    ("domains", "message"),
    [
        ((), "fetches none"),
        (("images.test",), "not in allowed_media"),
        (("*",), "no public address"),
    ],
)
def test_nothing_is_sent_unless_it_is_allowed(host, domains, message):
    with pytest.raises(RequestError, match=message):
        fetch(f"{host.url}/cat", *domains)
    assert host.hits == []


def test_allowed_urls_and_redirects_are_followed(host):
    fetch(f"{host.url}/go?/cat", HERE)
    fetch(f"{host.url}/my cat é.png?a=%20", "*", allow_private_media_hosts=True)
    assert [path for _, path in host.hits] == ["/go?/cat", "/cat", "/my%20cat%20%C3%A9.png?a=%20"]


def test_each_redirect_is_checked(host, tmp_path):
    CAT.save(file := tmp_path / "cat.png")
    with pytest.raises(RequestError, match="http or https"):
        fetch(f"{host.url}/go?{file.as_uri()}", HERE)
    with serving(Handler, "127.0.0.2", hits=[]) as other:
        with pytest.raises(RequestError, match="not in allowed_media_domains"):
            fetch(f"{host.url}/go?{other.url}/cat", HERE, allow_private_media_hosts=True)
        with pytest.raises(RequestError, match="no public address"):
            fetch(f"{host.url}/go?{other.url}/cat", HERE, "*")
        assert other.hits == []


def test_a_name_is_resolved_once_and_its_address_is_checked(host, monkeypatch):
    asked, resolve = [], socket.getaddrinfo

    def pretend(name, *arguments, **keywords):
        asked.append(name)
        return resolve(HERE, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", pretend)
    authority = f"images.test:{host.server_port}"
    with pytest.raises(RequestError, match="no public address"):
        fetch(f"http://{authority}/cat", "images.test")
    asked.clear()
    fetch(f"http://{authority}/cat", "Images.Test", HERE)
    assert asked.count("images.test") == 1
    assert host.hits == [(authority, "/cat")]


def test_a_look_up_that_fails_or_hangs_ends_the_fetch(monkeypatch):
    answered = threading.Event()

    def pretend(*_, **__):
        answered.wait(30)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", pretend)
    started = time.monotonic()
    with pytest.raises(RequestError, match="media_url_timeout"):
        fetch("http://images.test/cat", "images.test", media_url_timeout=0.05)
    assert time.monotonic() - started < 30
    answered.set()
    with pytest.raises(RequestError, match="gaierror"):
        fetch("http://images.test/cat", "images.test")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "status was 404"),
        ("loop", "more than 5 times"),
        ("announced", "over 1 MiB"),
        ("endless", "over 1 MiB"),
        ("drip?head", "media_url_timeout"),
        ("drip?body", "media_url_timeout"),
    ],
)
def test_a_download_has_limits(host, path, message):
    seconds = 0.1 if "drip" in path else 30
    with pytest.raises(RequestError, match=message):
        fetch(f"{host.url}/{path}", HERE, media_url_timeout=seconds, media_url_max_file_size_mb=1)


def test_addresses_are_classified_in_every_notation():
    """Only as text: nothing is sent."""
    private = ["10.1.2.3", "100.64.0.1", "224.0.0.1", "0.0.0.0", "::1", "fe80::1", "fd00::1"]
    wrapped = ["::ffff:10.1.2.3", "2002:a01:203::", "64:ff9b::10.1.2.3", "::10.1.2.3"]
    assert not any(map(is_public, private + wrapped))
    assert all(map(is_public, ["11.1.2.3", "2a00::1", "64:ff9b::11.1.2.3"]))
