"""What the parts that listen or call must agree on."""

import os
from collections.abc import Sequence
from socket import AF_INET
from typing import Any

SECRET = "GRAFTWORK_CLUSTER_SECRET"


def secret() -> bytes:
    # Stripped, since a secret that comes from a file has its newline on some machines only.
    return os.fsencode(os.environ.get(SECRET, "").strip())


def bracketed(host: str) -> str:
    """As it stands before a port."""
    return f"[{host}]" if ":" in host else host


def first_address(found: Sequence[tuple[Any, ...]]) -> str:
    """Among those of `getaddrinfo`. Both ends prefer IPv4, so a name means the same to them."""
    return str(min(found, key=lambda entry: entry[0] != AF_INET)[4][0])
