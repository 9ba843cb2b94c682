import pytest

from graftwork.transport.codec import Decoder, pack
from graftwork.transport.messages import Frame


def test_a_packed_frame_travels_once_and_arrives_writable():
    twice, once = Frame(memoryview(b"twice")), Frame(memoryview(b"once"))
    packed = pack([twice, once, twice])
    assert packed.count(b"twice") == 1
    first, second, third = Decoder(list[Frame]).unpack(packed)
    assert (first.data, second.data) == (b"twice", b"once")
    assert first is third
    assert not first.data.readonly


def test_nothing_else_passes_for_a_frame():
    with pytest.raises(TypeError, match="can't carry a complex"):
        pack(1j)
