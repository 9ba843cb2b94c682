"""Reads addresses, and decides which of them may be used."""

import socket
from ipaddress import ip_address

from graftwork.api import ConfigurationError
from graftwork_hardware_host.network import SECRET, bracketed, first_address, secret

Address = tuple[str, int]


def split_address(text: str) -> Address:
    host, _, port = text.removeprefix("tcp://").rpartition(":")
    is_bracketed = host.startswith("[") and host.endswith("]")
    name = host[1:-1] if is_bracketed else host
    if (
        not name
        or (":" in name) != is_bracketed
        or not port.isdecimal()
        or not 0 < int(port) < 2**16
    ):
        raise ConfigurationError(
            f"dist_init_addr can't be {text!r}. Give HOST:PORT, or [ADDRESS]:PORT for IPv6, with a "
            "port from 1 to 65535."
        )
    return name, int(port)


def join_address(address: Address) -> str:
    host, port = address
    return f"{bracketed(host)}:{port}"


def check_address(host: str) -> None:
    """A name passes for now. It is checked again as what it resolves to."""
    try:
        address = ip_address(host)
    except ValueError:
        return
    if address.is_unspecified:
        raise ConfigurationError(
            f"The nodes can't meet at {host}, which is every interface. Give the one address of "
            "node 0 that the others reach."
        )
    if not address.is_loopback and not secret():
        raise ConfigurationError(
            f"Nodes that meet at {host} need a shared secret. Set {SECRET} to the same value on "
            "each, such as one from `openssl rand -hex 32`."
        )


def resolve(host: str) -> str:
    """One address, and the same on every node: IPv4 if the name has both kinds."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise ConfigurationError(f"{host!r} is not a host name or an address.") from None
    address = first_address(found)
    check_address(address)
    return address
