"""A TCP connection whose ends have the same secret.

Each end sends a random challenge. The secret and the two challenges give a key, which signs every
message together with its direction and number. So the secret never travels, and nothing can be
altered, reflected or replayed. Messages are not encrypted.
"""

import hmac
import os
import select
import socket
import threading
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

_CALL, _ANSWER = b"graftwork nodes 1?", b"graftwork nodes 1!"
_ACCEPTED, _REFUSED = b"+", b"-"
_CHALLENGE_BYTES = _SIGNATURE_BYTES = 32
_MAX_BYTES = 2**24
HANDSHAKE_SECONDS = 10


class WrongSecret(ConnectionError):
    pass


class Stranger(ConnectionError):
    """The other end speaks another protocol, or another version of this one."""


class Wire:
    """Raises `OSError` for whatever goes wrong. Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket, secret: bytes, *, is_caller: bool) -> None:
        self._socket = connection
        self._ours, self._theirs = (_CALL, _ANSWER) if is_caller else (_ANSWER, _CALL)
        self._sent, self._received = count(), count()
        self._sending = threading.Lock()
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(HANDSHAKE_SECONDS)
            self._shake_hands(secret, is_caller)
        except BaseException:
            connection.close()
            raise

    @property
    def local_address(self) -> str:
        return str(self._socket.getsockname()[0])

    @property
    def has_news(self) -> bool:
        """Whether something has come, or the connection has ended."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(0))

    def set_timeout(self, seconds: float | None) -> None:
        self._socket.settimeout(seconds)

    def break_after_silence(self, seconds: int) -> None:
        """The two kernels keep watch, so that a busy process is never taken for a lost one."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        settings = {
            "TCP_KEEPIDLE": 1,
            "TCP_KEEPALIVE": 1,  # The same, on macOS.
            "TCP_KEEPINTVL": 1,
            "TCP_KEEPCNT": seconds,
            "TCP_USER_TIMEOUT": seconds * 1000,
        }
        for name, value in settings.items():
            if hasattr(socket, name):
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: object) -> None:
        payload = msgspec.msgpack.encode(message)
        with self._sending:
            signature = self._sign(self._ours, next(self._sent), payload)
            self._socket.sendall(len(payload).to_bytes(4) + signature + payload)

    def receive(self, kind: Any) -> Any:
        if (size := int.from_bytes(self._read(4))) > _MAX_BYTES:
            raise ConnectionError(f"a message of {size} bytes is too long")
        signature, payload = self._read(_SIGNATURE_BYTES), self._read(size)
        expected = self._sign(self._theirs, next(self._received), payload)
        if not hmac.compare_digest(signature, expected):
            raise ConnectionError("a message was altered on its way")
        try:
            return msgspec.msgpack.decode(payload, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Stranger(f"a message can't be read: {error}") from None

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Wakes a thread that is receiving.
        self._socket.close()

    def _shake_hands(self, secret: bytes, is_caller: bool) -> None:
        ours = os.urandom(_CHALLENGE_BYTES)
        self._socket.sendall(self._ours + ours)
        if self._read(len(self._theirs)) != self._theirs:
            raise Stranger("it speaks another protocol")
        theirs = self._read(_CHALLENGE_BYTES)
        challenges = ours + theirs if is_caller else theirs + ours
        self._key = hmac.digest(secret, _CALL + challenges, "sha256")
        proof = self._sign(self._ours, next(self._sent))
        expected = self._sign(self._theirs, next(self._received))
        # The caller proves itself first, so that merely calling yields nothing to test guesses on.
        if is_caller:
            self._socket.sendall(proof)
            agrees = self._read(1) == _ACCEPTED and self._reads(expected)
        else:
            agrees = self._reads(expected)
            self._socket.sendall(_ACCEPTED + proof if agrees else _REFUSED)
        if not agrees:
            raise WrongSecret("it has another secret")

    def _reads(self, signature: bytes) -> bool:
        return hmac.compare_digest(self._read(len(signature)), signature)

    def _sign(self, direction: bytes, number: int, payload: bytes = b"") -> bytes:
        return hmac.digest(self._key, direction + number.to_bytes(8) + payload, "sha256")

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (part := self._socket.recv(size - len(data))):
                raise ConnectionError("the connection was closed")
            data += part
        return bytes(data)
