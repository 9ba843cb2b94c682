"""A stored page: a header, then the page's row in each pool."""

import struct
from collections.abc import Sequence
from hashlib import sha256

VERSION = 1
_MAGIC = b"GRAFTKV\0"
_HEADER = struct.Struct("<8sI32s32sQ32s")
"""Magic, version, the model's identity, the page's name, the payload's length and its SHA-256."""


class BadPage(Exception):
    pass


def key_of(identity: bytes, name: bytes) -> str:
    return sha256(VERSION.to_bytes(4, "little") + identity + name).hexdigest()


def pack(identity: bytes, name: bytes, rows: Sequence[memoryview]) -> bytes:
    checksum = sha256()
    for row in rows:
        checksum.update(row)
    size = sum(row.nbytes for row in rows)
    return b"".join([_HEADER.pack(_MAGIC, VERSION, identity, name, size, checksum.digest()), *rows])


def unpack(identity: bytes, name: bytes, size: int, value: bytes) -> memoryview:
    if len(value) != _HEADER.size + size:
        raise BadPage("has the wrong length")
    *header, checksum = _HEADER.unpack_from(value)
    if header != [_MAGIC, VERSION, identity, name, size]:
        raise BadPage("is of another format, model or prefix")
    payload = memoryview(value)[_HEADER.size :]
    if sha256(payload).digest() != checksum:
        raise BadPage("fails its checksum")
    return payload
