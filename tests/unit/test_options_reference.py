from graftwork.cli.names import as_flag
from graftwork.registry import sglang
from tools.options_reference import PAGE, render


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == render(), "run `python -m tools.options_reference`"


def test_the_page_names_every_flag_of_sglangs():
    page = render().replace("=", "`")
    flags = set(sglang.FLAGS.values())
    assert len(flags) > 600
    assert [flag.name for flag in flags if f"`{as_flag(flag.name)}`" not in page] == []
