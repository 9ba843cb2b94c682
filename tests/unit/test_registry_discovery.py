"""Finding plugins, and containing their mistakes."""

import pytest

from graftwork.api import API_VERSION, ConfigurationError, Context, Provider, hookimpl
from graftwork.registry import Registry, Setup
from tests.support.site import empty_site, offering

site = pytest.fixture(empty_site, name="site", autouse=True)

BROKEN_PLUGINS = {
    "import": ("import acme_missing_library", "acme_missing_library"),
    "exit": ("raise SystemExit('no licence')", "no licence"),
    "misspelt hook": (
        """
        @hookimpl
        def graftwork_policy():
            yield Provider("broken", dict)
        """,
        "no hook graftwork_policy. Did you mean graftwork_",
    ),
    "a bare record": (
        """
        @hookimpl
        def graftwork_scheduling_policies():
            return Provider("broken", dict)
        """,
        "must yield its records",
    ),
    "text for a list": ('Provider("broken", dict, aliases="bad")', "give aliases as a list"),
    "text for a version": ('Provider("broken", dict, api_version="1")', "as a number"),
    "a misspelt capability": ('Provider("broken", dict, capabilities=["sink"])', "no capability"),
    "a list for a default": ('option([], "Names.")', "give a tuple, or None"),
    "hook raises midway": (
        """
        @hookimpl
        def graftwork_scheduling_policies():
            yield Provider("broken", dict)
            raise OSError("no driver")
        """,
        "no driver",
    ),
    "not a record": (
        """
        @hookimpl
        def graftwork_scheduling_policies():
            return ["broken"]
        """,
        "not a Provider",
    ),
    "plain record for a platform": (
        """
        @hookimpl
        def graftwork_platforms():
            yield Provider("broken", dict)
        """,
        "not a PlatformProvider",
    ),
    "field without option()": (
        """
        @dataclass(frozen=True)
        class Options:
            depth: int = 1

        @hookimpl
        def graftwork_scheduling_policies():
            yield Provider("broken", dict, options=Options)
        """,
        "Options.depth",
    ),
    "selected by an option that it lacks": (
        """
        @hookimpl
        def graftwork_scheduling_policies():
            yield Provider("broken", dict, selected_by="use_broken")
        """,
        "use_broken",
    ),
}


def policies(registry):
    return [(entry.name, entry.package) for entry in registry.entries("policy")]


def test_an_entry_point_is_found_and_tied_to_its_package(site):
    site.install_policy("acme-fair", "fair")
    assert policies(Registry()) == [("fair", "acme-fair")]


def test_a_duplicate_name_names_both_packages(site):
    site.install_policy("acme-one", "fair")
    site.install_policy("acme-two", "fair")
    with pytest.raises(ConfigurationError, match=r"acme-one and acme-two .* policy 'fair'"):
        Registry()
    assert policies(Registry(disabled=["acme-one"])) == [("fair", "acme-two")]


def test_an_alias_may_not_take_another_name(site):
    site.install_policy("acme-one", "fair")
    with pytest.raises(ConfigurationError, match=r"acme-one and Acme .* 'fair'"):
        Registry([offering("policy", Provider("just", dict, aliases=["fair"]))])


def test_kinds_have_separate_names():
    plugins = [offering(kind, Provider("fast", dict)) for kind in ("policy", "cache")]
    assert [entry.kind.name for entry in Registry(plugins)] == ["policy", "cache"]


@pytest.mark.parametrize(("source", "reason"), BROKEN_PLUGINS.values(), ids=BROKEN_PLUGINS)
def test_a_broken_plugin_is_reported_and_fatal_only_if_asked_for(site, caplog, source, reason):
    site.install("acme-broken", source)
    site.install_policy("acme-fair", "fair")
    setup = Setup({})
    assert policies(setup.registry) == [("fair", "acme-fair")]
    assert setup.named("policy") is None
    assert "acme-broken" in caplog.text
    assert reason in caplog.text

    with pytest.raises(ConfigurationError, match=f"acme-broken failed to load: .*{reason}"):
        Setup({"schedule_policy": "broken"}).require(["policy"])
    with pytest.raises(ConfigurationError, match=f"acme_broken can't be loaded: .*{reason}"):
        Setup({"plugins": ["acme_broken"]})


def test_a_provider_is_imported_only_when_it_is_built():
    plugin = offering("policy", Provider("lazy", "acme_missing_library:Policy"))
    setup = Setup({"plugins": [plugin]})
    entry = setup.lookup("policy", "lazy")
    with pytest.raises(ConfigurationError, match=r"'lazy' \(Acme\) can't be imported: No module"):
        setup.build(entry, Context())


@pytest.mark.parametrize("name", ["acme_absent", "acme.py", "./acme"])
def test_a_plugin_that_is_not_found_names_the_way_out(name):
    with pytest.raises(ConfigurationError, match="whose folder is in PYTHONPATH"):
        Registry([name])


def test_an_optional_hook_of_a_later_release_is_passed_over():
    plugin = offering("policy", Provider("fair", dict))
    type(plugin).graftwork_novelties = hookimpl(optionalhook=True)(lambda self: ())
    assert policies(Registry([plugin])) == [("fair", "Acme")]


def test_providers_that_wrap_each_other_are_refused():
    one = Provider("one", lambda context: context.build("two"))
    two = Provider("two", lambda context: context.build("one"))
    setup = Setup({"plugins": [offering("policy", one, two)]})
    with pytest.raises(ConfigurationError, match=r"'one' \(Acme\) can't wrap itself"):
        setup.build(setup.lookup("policy", "one"), Context())


@pytest.mark.parametrize("answer", [False, True])
def test_an_availability_check_must_give_a_reason_and_not_a_boolean(answer):
    setup = Setup({"plugins": [offering("policy", Provider("odd", dict, check=lambda: answer))]})
    with pytest.raises(ConfigurationError, match=f"a reason or None, not {answer}"):
        setup.lookup("policy", "odd")


def test_a_provider_for_a_newer_api_is_listed_but_refused():
    plugin = offering("policy", Provider("future", dict, api_version=API_VERSION + 1))
    setup = Setup({"plugins": [plugin]})
    assert policies(setup.registry) == [("future", "Acme")]
    with pytest.raises(ConfigurationError, match=f"API {API_VERSION + 1}; upgrade graftwork-core"):
        setup.lookup("policy", "future")


def test_an_availability_check_that_raises_spoils_only_its_provider():
    plugin = offering("policy", Provider("odd", dict, check=lambda: 1 / 0), Provider("fair", dict))
    setup = Setup({"plugins": [plugin]})
    with pytest.raises(ConfigurationError, match=r"ZeroDivisionError.*Usable here: fair"):
        setup.lookup("policy", "odd")


def test_a_given_plugin_may_be_a_name_a_module_or_an_object(site):
    site.install_policy("acme-fair", "fair")
    hidden = ["acme-fair"]
    assert policies(Registry(["acme_fair"], hidden)) == [("fair", "acme_fair")]
    assert policies(Registry([__import__("acme_fair")], hidden)) == [("fair", "acme_fair")]
    plugin = offering("policy", Provider("fair", dict))
    assert policies(Registry([plugin], hidden)) == [("fair", "Acme")]


def test_a_given_plugin_without_providers_is_refused():
    with pytest.raises(ConfigurationError, match=r"json offers no provider.*hookimpl"):
        Registry(["json"])


@pytest.mark.parametrize("spelling", ["acme-loud", "Acme_Loud", "acme.loud", "acme-loud-entry"])
def test_a_disabled_plugin_is_not_even_imported(site, spelling):
    site.install("acme-loud", "raise RuntimeError('imported')")
    assert Registry(disabled=[spelling]).failures == {}


def test_disabling_what_is_not_installed_is_refused():
    with pytest.raises(ConfigurationError, match="acme-typo, but no such plugin"):
        Registry(disabled=["acme-typo"])


def test_asking_for_a_disabled_provider_says_that_it_is_hidden(site):
    site.install_policy("graftwork-schedulers-fake", "lpm")
    setup = Setup({"disable_plugins": ["graftwork-schedulers-fake"], "schedule_policy": "lpm"})
    with pytest.raises(ConfigurationError, match="disable_plugins hides graftwork-schedulers-fake"):
        setup.named("policy")
