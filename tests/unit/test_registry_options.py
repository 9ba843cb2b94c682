"""Options: their names, types and bounds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import pytest

from graftwork.api import ConfigurationError, Provider, option
from graftwork.registry import Setup
from graftwork.registry.kinds import KINDS
from graftwork.registry.options import build_options
from tests.support.site import empty_site, offering

site = pytest.fixture(empty_site, name="site", autouse=True)


@dataclass(frozen=True)
class TileOptions:
    tile_size: int = option(16, "Rows in a tile.", aliases=("tile_rows",), minimum=1, maximum=64)
    tile_share: float = option(0.5, "The share of memory.")
    tile_order: Literal["rows", "columns"] = option("rows", "Which way to walk.")
    tile_log: str | None = option(None, "A file.")
    tile_twice: bool = option(False, "Do it again.")


def setup_with(**options):
    providers = Provider("tiled", dict, options=TileOptions), Provider("plain", dict)
    return Setup({"plugins": [offering("attention", *providers)], **options})


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("tile_size", 1, 1),
        ("tile_size", 64, 64),
        ("tile_size", "32", 32),
        ("tile_size", None, 16),
        ("tile_share", 1, 1.0),
        ("tile_share", "0.25", 0.25),
        ("tile_order", "columns", "columns"),
        ("tile_log", Path("a/b"), "a/b"),
        ("tile_log", "007", "007"),
        ("tile_twice", "false", False),
        ("tile_twice", True, True),
    ],
)
def test_a_value_arrives_as_the_declared_type(name, given, expected):
    value = getattr(setup_with(**{name: given}).get(TileOptions), name)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "given", "way_out"),
    [
        ("tile_size", 0, "from 1 to 64"),
        ("tile_size", 65, "from 1 to 64"),
        pytest.param("tile_size", 10**400, "from 1 to 64", id="beyond-floats"),
        ("tile_size", 1.5, "Expected `int`"),
        ("tile_size", True, "Expected `int`"),
        ("tile_size", "many", "Expected `int`"),
        ("tile_share", float("nan"), "finite"),
        ("tile_share", "inf", "finite"),
        ("tile_order", "diagonal", "Choose from rows, columns"),
        ("tile_twice", "maybe", "Expected `bool`"),
        ("page_size", 0, "from 1"),
        ("disable_plugins", "acme", "Expected `array`"),
    ],
)
def test_a_bad_value_names_its_option_and_what_is_allowed(name, given, way_out):
    with pytest.raises(ConfigurationError, match=f"{name} can't be .*{way_out}"):
        setup_with(**{name: given})


def test_an_alias_sets_the_option_and_may_not_contradict_it():
    assert setup_with(tile_rows=8).values()["tile_size"] == 8
    assert setup_with(tile_rows=8, tile_size=8).values()["tile_size"] == 8
    with pytest.raises(ConfigurationError, match="tile_size and tile_rows are one option"):
        setup_with(tile_rows=8, tile_size=4)


def test_each_unknown_option_gets_the_nearest_name():
    with pytest.raises(ConfigurationError) as caught:
        setup_with(tile_sise=8, contex_length=64, qqq=1)
    assert str(caught.value).splitlines() == [
        "There is no option 'tile_sise'. Did you mean tile_size?",
        "There is no option 'contex_length'. Did you mean context_length?",
        "There is no option 'qqq'. `graftwork serve --help` lists them.",
    ]


def test_the_option_of_an_uninstalled_plugin_names_its_package():
    with pytest.raises(ConfigurationError, match="needs the package graftwork-cache-radix"):
        setup_with(radix_eviction_policy="lfu")


def test_the_option_of_a_broken_plugin_points_at_the_failure(site):
    site.install("acme-broken", "import acme_missing_library")
    with pytest.raises(ConfigurationError, match=r"acme-broken failed .*acme_missing_library"):
        setup_with(acme_depth=2)


@pytest.mark.parametrize(
    ("tile_size", "built", "warnings"),
    [
        (
            8,
            "plain",
            ["tile_size has no effect: the attention backend 'tiled' (Acme) is not in use."],
        ),
        (8, "tiled", []),
        (16, "plain", []),
    ],
)
def test_a_changed_option_that_nothing_reads_is_warned_of(caplog, tile_size, built, warnings):
    setup_with(tile_size=tile_size).warn_about_unused_options({("attention", built)})
    assert caplog.messages == warnings


@pytest.mark.parametrize(
    "kind", ["balancer", "detokenizer", "draft_policy", "lora", "media", "pooler", "transfer"]
)
def test_a_provider_that_is_named_and_never_built_is_warned_of(caplog, kind):
    option = KINDS[kind].option
    Setup({option: "auto"}).warn_about_unused_options(set())
    setup = Setup({option: "mine"})
    setup.warn_about_unused_options({(kind, "mine")})
    assert caplog.messages == []
    setup.warn_about_unused_options(set())
    [warning] = caplog.messages
    assert warning.startswith(f"{option} has no effect")
    with pytest.raises(ConfigurationError, match="named 'mine'"):
        setup.check_optional_names()


def test_an_option_shared_with_a_provider_in_use_is_not_warned_of(caplog):
    providers = (Provider(name, dict, options=TileOptions) for name in ("one", "two"))
    setup = Setup({"plugins": [offering("attention", *providers)], "tile_size": 8})
    setup.warn_about_unused_options({("attention", "two")})
    assert caplog.messages == []
    setup.warn_about_unused_options(set())
    assert len(caplog.messages) == 1


def test_annotated_constraints_hold():
    @dataclass(frozen=True)
    class Tiles:
        tile_size: Annotated[int, msgspec.Meta(multiple_of=16)] = option(16, "Tokens.")

    assert build_options(Tiles, {"tile_size": "32"}).tile_size == 32
    with pytest.raises(ConfigurationError, match=r"tile_size can't be 20.*multiple of 16"):
        build_options(Tiles, {"tile_size": 20})


def test_an_option_may_be_a_path():
    @dataclass(frozen=True)
    class Options:
        book: Path | None = option(None, "A file.")

    for given in ("a/b", Path("a/b")):
        assert build_options(Options, {"book": given}).book == Path("a/b")
    with pytest.raises(ConfigurationError, match="book can't be 3"):
        build_options(Options, {"book": 3})
