"""Which provider serves each part."""

import itertools
from dataclasses import dataclass, replace

import pytest

from graftwork.api import ConfigurationError, Context, PlatformProvider, Provider, option
from graftwork.registry import Setup
from tests.support.site import empty_site, offering

site = pytest.fixture(empty_site, name="site", autouse=True)

HOST = PlatformProvider(
    "host",
    dict,
    accelerator=False,
    prefers={"attention": ["absent", "busy", "tiled", "plain"], "decode_attention": ["plain"]},
)


def setup_with(kind, *providers, **options):
    plugins = [offering(kind, provider) for provider in providers]
    if kind != "platform":
        plugins.append(offering("platform", HOST))
    return Setup({"plugins": plugins, **options})


def names(entries):
    return [entry.name for entry in entries]


def test_the_order_of_entry_points_decides_nothing(site):
    for name in ("aaa", "fcfs", "zzz"):
        site.install_policy(f"acme-{name}", name)
    for order in itertools.permutations(site.packages):
        site.packages = list(order)
        assert setup_with("policy").choose("policy").name == "fcfs"
        with pytest.raises(ConfigurationError, match=r"fits: aaa, zzz\. Set schedule_policy"):
            setup_with("policy", disable_plugins=["acme-fcfs"]).choose("policy")


def test_the_platform_orders_the_usable_providers_that_it_lists():
    providers = [Provider(name, dict) for name in ("plain", "tiled", "unlisted")]
    providers.append(Provider("busy", dict, check=lambda: "no device"))
    for order in itertools.permutations(providers):
        setup = setup_with("attention", *order)
        assert names(setup.candidates("attention")) == ["tiled", "plain"]
        assert names(setup.candidates("attention", role="decode_attention")) == ["plain"]


@pytest.mark.parametrize(("asked", "chosen"), [("own", "own"), ("mine", "own"), ("auto", "tiled")])
def test_a_name_or_an_alias_overrides_the_preference(asked, chosen):
    providers = Provider("tiled", dict), Provider("own", dict, aliases=["mine"])
    setup = setup_with("attention", *providers, attention_backend=asked)
    assert names(setup.candidates("attention")) == [chosen]


def test_an_unlisted_provider_serves_when_it_stands_alone():
    assert setup_with("policy", Provider("fair", dict)).choose("policy").name == "fair"


def test_a_provider_made_for_the_subject_comes_before_a_general_one():
    special = Provider("gguf", dict, handles=lambda path: path.endswith(".gguf"))
    setup = setup_with("loader", Provider("safetensors", dict), special)
    assert setup.choose("loader", subject="model.gguf").name == "gguf"
    assert setup.choose("loader", subject="model").name == "safetensors"


def test_a_subject_that_nothing_handles_is_named():
    setup = setup_with("model", Provider("llama", dict, handles="Llama".__eq__))
    with pytest.raises(ConfigurationError, match=r"No model can serve Mamba\. Installed: llama"):
        setup.choose("model", subject="Mamba")


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("busy", r"'busy' \(Acme\) can't be used: no device"),
        ("triton", "needs the package graftwork-attention-triton"),
        ("nonsense", "no attention backend named 'nonsense'"),
    ],
)
def test_a_named_provider_is_never_replaced_by_another(asked, message):
    providers = Provider("plain", dict), Provider("busy", dict, check=lambda: "no device")
    with pytest.raises(ConfigurationError, match=f"{message}. Usable here: plain"):
        setup_with("attention", *providers, attention_backend=asked).choose("attention")


def test_a_usable_accelerator_comes_before_the_host():
    card, other = PlatformProvider("card", dict), PlatformProvider("other", dict)
    absent = PlatformProvider("absent", dict, check=lambda: "no device")
    assert setup_with("platform", HOST, absent).platform.name == "host"
    assert setup_with("platform", HOST, absent, card).platform.name == "card"
    assert setup_with("platform", HOST, card, device="host").platform.name == "host"
    with pytest.raises(ConfigurationError, match=r"card, other\. Set device"):
        _ = setup_with("platform", other, HOST, card).platform
    with pytest.raises(ConfigurationError, match=r"Installed: absent \(no device\)"):
        _ = setup_with("platform", absent).platform


def test_installing_another_platform_for_the_host_changes_no_choice():
    assert setup_with("platform", HOST, replace(HOST, name="cpu")).platform.name == "cpu"


def test_a_switch_names_its_provider():
    @dataclass(frozen=True)
    class Options:
        forget: bool = option(False, "Keep nothing.")

    caches = Provider("radix", dict), Provider("off", dict, options=Options, selected_by="forget")
    assert setup_with("cache", *caches).choose("cache").name == "radix"
    assert setup_with("cache", *caches, forget=True).choose("cache").name == "off"
    agreeing = setup_with("cache", *caches, forget=True, cache_backend="off")
    assert agreeing.choose("cache").name == "off"
    with pytest.raises(ConfigurationError, match="cache_backend=radix and forget disagree"):
        setup_with("cache", *caches, forget=True, cache_backend="radix").choose("cache")


def test_every_missing_kind_is_named_with_its_packages():
    with pytest.raises(ConfigurationError) as caught:
        setup_with("policy", Provider("fair", dict)).require(["policy", "cache", "detokenizer"])
    assert str(caught.value).splitlines()[1:] == [
        "  prefix cache: graftwork-cache-radix or graftwork-cache-none",
        "  detokenizer: graftwork-text-incremental",
    ]


def test_require_checks_names_when_the_kinds_come_from_an_iterator():
    setup = setup_with("policy", Provider("fair", dict), schedule_policy="nonsense")
    with pytest.raises(ConfigurationError, match="nonsense"):
        setup.require(iter(["policy"]))


def test_a_wrapper_and_what_it_wraps_each_get_their_own_options():
    @dataclass(frozen=True)
    class InnerOptions:
        depth: int = option(1, "How deep.")

    @dataclass(frozen=True)
    class OuterOptions:
        width: int = option(1, "How wide.")

    inner = Provider("inner", lambda context: context.options, options=InnerOptions)
    outer = Provider("outer", lambda c: (c.options, c.build("inner")), options=OuterOptions)
    setup = setup_with("policy", inner, outer, depth=2, width=3, schedule_policy="outer")
    assert setup.build(setup.choose("policy"), Context()) == (OuterOptions(3), InnerOptions(2))
    assert setup.built == {("policy", "inner"), ("policy", "outer")}
