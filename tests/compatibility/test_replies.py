"""A reply may gain a field, but never lose one or change its type."""

import pytest

from tests.compatibility.replies import REPLIES, current_replies, value_parts
from tools.public_surface import breaks, read


def test_no_reply_has_lost_a_field(tmp_path):
    found = list(breaks(read(REPLIES), current_replies(tmp_path)))
    assert found == [], "See Compatibility in docs/plugins.md."


@pytest.mark.parametrize(
    ("info", "found"),
    [
        ({"cached": 1}, ["reply[].meta_info.cached_tokens is gone"]),
        ({"cached_tokens": "1"}, ["reply[].meta_info.cached_tokens has lost: gives number"]),
        ({"cached_tokens": 0.5, "new": None}, []),
    ],
)
def test_a_change_to_a_reply(info, found):
    old, new = (
        dict(value_parts("reply", [{"meta_info": one}])) for one in ({"cached_tokens": 1}, info)
    )
    assert list(breaks(old, new)) == found
