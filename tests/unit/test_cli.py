import json
import subprocess
import sys
from importlib.metadata import version

import pytest

from graftwork.cli import main
from tests.support.site import empty_site

ACME = '''
import json
from graftwork.api import Command, CommandProvider, ConfigurationError

@dataclass(frozen=True)
class ShowOptions:
    """What to show."""
    status: int = option(0, "The exit status, 100% of the time.", minimum=0)

@dataclass(frozen=True)
class TiledOptions:
    tile_sizes: tuple[int, ...] | None = option(None, "Sizes.", aliases=("tiles",))
    tile_names: dict[str, int] | None = option(None, "Names.")

@dataclass(frozen=True)
class CopyOptions:
    source: str = option("", "What to read.")
    output: str = option("", "Where to write.", aliases=("o",))

class Copy(Command):
    def run(self):
        print(self.context.options.source, self.context.options.output)
        return 0

class Show(Command):
    def run(self):
        print(json.dumps(self.context.engine_options))
        return self.context.options.status

@hookimpl
def graftwork_commands():
    yield Provider("show", Show, summary="Print the options.", options=ShowOptions)
    yield Provider("wrapped", lambda context: context.build("show"), options=ShowOptions)
    yield CommandProvider(
        "xcopy", Copy, options=CopyOptions, positionals=["source"], engine_flags=False
    )
    yield Provider("absent", "acme_absent:Command")
    yield Provider("blocked", Show, check=lambda: "it is raining")

@hookimpl
def graftwork_scheduling_policies():
    yield Provider("tiled", dict, summary="In tiles.", options=TiledOptions)
    yield Provider("rainy", dict, check=lambda: "it is dry")
'''


@pytest.fixture
def site(tmp_path, monkeypatch):
    for site in empty_site(tmp_path, monkeypatch):
        site.install("acme", ACME)
        yield site


@pytest.fixture
def run(capsys):
    """What a command line prints: to stdout if it succeeds, else to stderr."""

    def run(line, status=0):
        try:
            assert main(line.split()) == status
        except SystemExit as leaving:
            assert leaving.code == status  # noqa: PT017
        out, err = capsys.readouterr()
        return err if status else out

    return run


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--model-path a --page-size=16", {"model_path": "a", "page_size": 16}),
        ("--model null", {"model_path": "null"}),
        ("--revision 007", {"revision": "007"}),
        ("--mem-frac 0.5", {"mem_fraction_static": 0.5}),
        ("--chunked-prefill-size -1", {"chunked_prefill_size": -1}),
        ("--in-process --dtype half", {"in_process": True, "dtype": "half"}),
        ("--in-process false", {"in_process": False}),
        ("--enable-mixed-chunk=True", {"enable_mixed_chunk": True}),
        ("--tiles 1 2 --tile-sizes 4", {"tile_sizes": [1, 2, 4]}),
        ('--tile-names {"a":1}', {"tile_names": {"a": 1}}),
        ("--log-level error", {"log_level": "error"}),
    ],
)
def test_flags_become_engine_options(site, run, flags, options):
    assert json.loads(run(f"show {flags}")) == {"log_level": "info"} | options


@pytest.mark.parametrize("command", ["show", "wrapped"])
def test_a_command_gets_its_own_options_and_sets_the_status(site, capsys, command):
    assert main([command, "--status", "7"]) == 7
    assert "status" not in json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Start with a command: absent, blocked, plugins, show"),
        ("--port 1", "Start with a command"),
        ("serve --model m", "needs the package graftwork-server"),
        ("shwo", "no command named 'shwo'. Usable here: absent, show"),
        ("absent", "can't be imported"),
        ("blocked", "it is raining"),
        ("show --page-sise 16", "There is no flag --page-sise. Did you mean --page-size?"),
        ("show --page_size=16", "There is no flag --page_size. Did you mean --page-size?"),
        ("show --zzz", "`graftwork show --help` lists"),
        ("show --cuda-graph-max-bs 8", "needs the package graftwork-hardware-cuda"),
        ("show stray", "'stray' belongs to no flag. If it is the model, put --model"),
        ("show --max 1", "ambiguous"),
        ("show --page-size", "--page-size"),
        ("show --page-size many", "page_size can't be 'many'"),
        ("show --mem-fraction-static nan", "finite"),
        ("show --status -1", "status can't be -1"),
        ("show --dtype int8", "Choose from auto, half"),
        ("show --in-process maybe", "in_process can't be 'maybe'"),
        ("show --tile-names {", "--tile-names"),
        ("show --plugins acme_absent", "acme_absent can't be loaded"),
        ("plugins --jsno", "Did you mean --json?"),
    ],
)
def test_a_mistake_gets_one_line(site, run, line, message):
    (printed,) = run(line, status=2).splitlines()
    assert message in printed


def test_help_lists_commands_and_groups_flags_by_owner(site, run):
    assert "show        Print the options." in run("--help")
    text = run("show --help")
    landmarks = [
        "What to show (acme):",
        "100%",
        "(graftwork-core):",
        "--model",
        "\nacme:",
        "--tiles",
    ]
    places = [text.index(landmark) for landmark in landmarks]
    assert places == sorted(places)


def test_an_unpackaged_plugin_brings_commands_and_flags(site, run):
    site.packages.clear()
    options = json.loads(run("show --tiles 3 --plugins acme"))
    assert (options["plugins"], options["tile_sizes"]) == (["acme"], [3])
    assert "In tiles." not in run("plugins")
    assert "In tiles." in run("plugins --plugins acme")
    assert "In tiles." in run("plugins --plug acme")


def test_plugins_says_what_is_unusable_missing_or_broken(site, run):
    site.install("broken", "raise ImportError('no driver')")
    text = run("plugins")
    for fact in ("because it is dry", "install graftwork-hardware-cpu", "broken: ImportError"):
        assert fact in text
    report = json.loads(run("plugins --json"))
    assert report["failed"] == [{"package": "broken", "reason": "ImportError: no driver"}]
    assert report["providers"][0] == {
        "kind": "policy",
        "name": "rainy",
        "aliases": [],
        "package": "acme",
        "summary": "",
        "usable": False,
        "reason": "it is dry",
        "default": False,
    }


def test_plugins_marks_the_defaults(run):
    def defaults(flags):
        providers = json.loads(run(f"plugins --json {flags}"))["providers"]
        return {entry["kind"]: entry["name"] for entry in providers if entry["default"]}

    assert defaults("").items() >= {"policy": "fcfs", "cache": "radix"}.items()
    assert defaults("--disable-plugins graftwork-cache-radix")["cache"] == "none"
    assert ["fcfs", "default"] in [line.split()[:2] for line in run("plugins").splitlines()]


def test_a_command_with_a_bare_word_and_no_engine_flags(site, run):
    assert run("xcopy a -o b") == run("xcopy --output b a") == "a b\n"
    assert "SOURCE" in run("xcopy -o b", status=2)
    assert "no flag --page-size" in run("xcopy a --page-size 2", status=2)


def test_version(run):
    assert run("--version") == f"graftwork {version('graftwork-core')}\n"


@pytest.mark.parametrize("line", ["--help", "plugins", "serve --help"])
def test_nothing_heavy_is_imported(line):
    command = [sys.executable, "-X", "importtime", "-m", "graftwork", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "serve" in done.stdout.lower()
    assert "pluggy" in imported
    assert not imported & {"torch", "transformers", "triton", "fastapi"}


def test_a_disabled_plugin_takes_its_commands_along(site, run):
    assert "no command named 'show'" in run("show --disable-plugins acme", status=2)
