"""Who may be on the other end of a link."""

import hashlib
import ipaddress

import zmq
from zmq.utils import z85

from graftwork_hardware_host.network import secret


class Trust:
    """With a secret, links are encrypted with keys that both ends derive from it (CurveZMQ).

    Only a holder of the secret has the server's key, or the proof that is sent under it.
    """

    def __init__(self) -> None:
        self.proof = self._server_key = b""
        if shared := secret():
            # A slow hash, as a recorded handshake can be tried against guesses.
            keys = hashlib.scrypt(shared, salt=b"graftwork-kv", n=2**14, r=8, p=1)
            self.proof, self._server_key = keys[:32], z85.encode(keys[32:])

    def allows(self, host: str) -> bool:
        return bool(self.proof) or _is_loopback(host)

    def guard_server(self, socket: zmq.Socket) -> None:  # type: ignore[type-arg]
        if self._server_key:
            socket.curve_secretkey = self._server_key
            socket.curve_server = True

    def guard_client(self, socket: zmq.Socket) -> None:  # type: ignore[type-arg]
        if self._server_key:
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = zmq.curve_public(self._server_key)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
