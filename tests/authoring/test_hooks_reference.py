from graftwork.api.hookspecs import Hooks
from tools.hooks_reference import PAGE, render


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == render(), "run `python -m tools.hooks_reference`"


def test_the_page_has_every_hook():
    hooks = [name for name in vars(Hooks) if not name.startswith("_")]
    assert len(hooks) > 20
    assert [hook for hook in hooks if f"## `{hook}`" not in PAGE.read_text("utf-8")] == []
