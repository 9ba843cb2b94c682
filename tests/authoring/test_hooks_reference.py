import re

from graftwork import api, layers, testing
from graftwork.api.hookspecs import Hooks
from tools.hooks_reference import PAGE, render


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == render(), "run `python -m tools.hooks_reference`"


def test_the_page_has_every_class_and_alias():
    page = PAGE.read_text("utf-8")
    names = [name for name in (*api.__all__, *testing.__all__) if name[0].isupper()]
    names += layers.__all__
    shown = re.findall(r"(?m)^(?:### |\| )`(\w+)", page)
    assert set(names) - set(shown) == {"API_VERSION"}


def test_the_page_has_every_hook():
    hooks = [name for name in vars(Hooks) if not name.startswith("_")]
    assert len(hooks) > 20
    assert [hook for hook in hooks if f"## `{hook}`" not in PAGE.read_text("utf-8")] == []
