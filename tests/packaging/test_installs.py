"""Graftwork as a user installs it, away from the checkout."""

import json
import shutil
import sys
import zipfile
from email import message_from_bytes

import pytest

from tests.support.environments import BUILD_TOOLS, Environment, run, snapshot
from tests.support.outside_tools import tool
from tools.members import ROOT, all_members, installed_with

MEMBERS = all_members()
VERSION = (ROOT / "VERSION").read_text().strip()
PROMPT, NEW_TOKENS = "Grafts take", 6

LIBRARIES = {
    "graftwork-core",
    "graftwork-grammar-schemas",
    "graftwork-hardware-accelerator",
    "graftwork-hardware-host",
}
"""They offer no provider."""
HAND_PICKED = [
    "graftwork-attention-torch-native",
    "graftwork-cache-none",
    "graftwork-hardware-cpu",
    "graftwork-hardware-host",
    "graftwork-kernels-torch",
    "graftwork-loaders-standard",
    "graftwork-models-standard",
    "graftwork-sampling-torch",
    "graftwork-schedulers-basic",
    "graftwork-text-huggingface",
    "graftwork-text-incremental",
]

GENERATE = f"""
import json, sys
import graftwork

assert graftwork.__file__.startswith(sys.prefix), graftwork.__file__
with graftwork.Engine(model_path=sys.argv[1], **json.loads(sys.argv[2])) as engine:
    sampling = dict(temperature=0, max_new_tokens={NEW_TOKENS}, ignore_eos=True)
    print(engine.generate({PROMPT!r}, sampling)["output_ids"])
"""

START = """
import sys
from graftwork import Engine
from graftwork.api import ConfigurationError

try:
    Engine(model_path=sys.argv[1])
except ConfigurationError as error:
    print(error)
"""

OUTSIDE_PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "acme-trickle"
version = "1"
dependencies = ["graftwork-core", "graftwork-schedulers-basic"]

[project.entry-points.graftwork]
trickle = "acme_trickle"
"""

OUTSIDE_POLICY = '''
from dataclasses import dataclass

from graftwork.api import Provider, SchedulingPolicy, hookimpl, option


@dataclass(frozen=True)
class Options:
    trickle_log: str = option("", "Where each step's grants are written.")


class Trickle(SchedulingPolicy):
    """In order of arrival, three prompt tokens a step."""

    def __init__(self, context):
        super().__init__(context)
        self.inner = context.build("fcfs")

    def add(self, request):
        self.inner.add(request)

    def remove(self, request):
        self.inner.remove(request)

    def candidates(self):
        return self.inner.candidates()

    def limit_grant(self, request, num_tokens):
        return min(num_tokens, 3)

    def served(self, requests, num_tokens):
        with open(self.context.options.trickle_log, "a") as log:
            print(*num_tokens, file=log)


@hookimpl
def graftwork_scheduling_policies():
    yield Provider("trickle", Trickle, options=Options)
'''


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The file of each member, by name."""
    directory = tmp_path_factory.mktemp("wheels")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", directory]
    for member in MEMBERS.values():
        run(*build, cwd=member.path)
    return {name: next(directory.glob(f"{name.replace('-', '_')}-*.whl")) for name in MEMBERS}


@pytest.fixture(scope="module")
def expected_ids(tiny_llama):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(tiny_llama)(PROMPT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)
    return output[0, -NEW_TOKENS:].tolist()


def from_wheels(path, wheels, names):
    environment = Environment(path, [MEMBERS[name] for name in names], BUILD_TOOLS)
    environment.install(*(wheels[name] for name in names))
    return environment


def generate(environment, model, **options):
    return json.loads(environment.run("python", "-c", GENERATE, model, json.dumps(options)))


def test_each_wheel_holds_its_whole_package_and_nothing_else(wheels):
    for name, member in MEMBERS.items():
        files = (file for file in (member.path / member.module).rglob("*") if file.is_file())
        sources = {str(f.relative_to(member.path)) for f in files if "__pycache__" not in f.parts}
        with zipfile.ZipFile(wheels[name]) as wheel:
            held = {file for file in wheel.namelist() if ".dist-info/" not in file}
        assert held == sources | {file.name for file in member.path.glob("*.pth")}
        assert f"{member.module}/py.typed" in sources
    with zipfile.ZipFile(wheels["graftwork-core"]) as wheel:
        assert "graftwork/registry/catalog.toml" in wheel.namelist()


def test_members_require_each_other_at_a_version_that_no_index_can_serve(wheels):
    assert "+" in VERSION
    for name in MEMBERS.keys() - {"graftwork-core"}:
        with zipfile.ZipFile(wheels[name]) as wheel:
            file = next(file for file in wheel.namelist() if file.endswith("/METADATA"))
            metadata = message_from_bytes(wheel.read(file))
        assert metadata["Version"] == VERSION
        assert f"graftwork-core=={VERSION}" in metadata.get_all("Requires-Dist")


WHOSE_SGLANG = "from importlib.util import find_spec; print(find_spec('sglang').origin)"


def test_a_real_sglang_is_found_first_wherever_it_is_on_the_path(tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang" / "__init__.py").write_text("print('real')")
    script = "import sys; assert 'graftwork_compat_sglang' in sys.modules; "
    script += f"sys.path.append({str(tmp_path)!r}); import sglang"
    assert run(sys.executable, "-c", script, cwd=ROOT) == "real\n"


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_the_sglang_name_comes_and_goes_without_touching_a_real_sglang(tmp_path, wheels):
    environment, ours = Environment(tmp_path, []), wheels["graftwork-compat-sglang"]
    packages = next(environment.prefix.rglob("site-packages"))
    uninstall = [sys.executable, "-m", "pip", "--python", environment.prefix, "uninstall", "-y"]

    def files():
        found = (file for file in environment.prefix.rglob("*") if file.is_file())
        return {file: hash(file.read_bytes()) for file in found if file.suffix != ".pyc"}

    def origin():
        return environment.run("python", "-c", WHOSE_SGLANG).strip()

    source = next(tool("bench_serving").parent.rglob("site-packages"))
    for folder in source.glob("sglang*"):
        shutil.copytree(folder, packages / folder.name)
    real, before = str(packages / "sglang" / "__init__.py"), files()
    environment.install("--no-deps", ours)
    assert (origin(), before.items() <= files().items()) == (real, True)
    run(*uninstall, "graftwork-compat-sglang", cwd=tmp_path)
    assert (origin(), files()) == (real, before)

    environment.install("--no-deps", ours)
    run(*uninstall, "sglang", cwd=tmp_path)
    assert origin() == str(packages / "graftwork_compat_sglang" / "sglang" / "__init__.py")


@pytest.mark.full
def test_core_alone_names_the_missing_packages(tmp_path, wheels, tiny_llama):
    environment = from_wheels(tmp_path, wheels, ["graftwork-core"])
    message = environment.run("python", "-c", START, tiny_llama)
    assert {name for name in HAND_PICKED if name not in message} <= LIBRARIES
    assert "plugins" in environment.run("graftwork", "--help")


@pytest.mark.full
def test_hand_picked_plugins_generate_under_a_policy_from_outside(
    tmp_path, wheels, tiny_llama, expected_ids
):
    environment = from_wheels(tmp_path, wheels, ["graftwork-core", *HAND_PICKED])
    assert generate(environment, tiny_llama) == expected_ids

    project, log = tmp_path / "acme", tmp_path / "grants.txt"
    project.mkdir()
    (project / "pyproject.toml").write_text(OUTSIDE_PROJECT)
    (project / "acme_trickle.py").write_text(OUTSIDE_POLICY)
    environment.install(project)
    assert "acme-trickle" in environment.run("graftwork", "plugins")
    options = {"schedule_policy": "trickle", "trickle_log": str(log)}
    assert generate(environment, tiny_llama, **options) == expected_ids
    grants = [int(word) for word in log.read_text().split()]
    assert grants[:3] == [3, 3, 3]


@pytest.mark.full
@pytest.mark.parametrize("extras", [(), ("all",)], ids=["default", "all"])
def test_an_install_from_wheels_generates(tmp_path, wheels, tiny_llama, expected_ids, extras):
    environment = from_wheels(tmp_path, wheels, [member.name for member in installed_with(*extras)])
    assert generate(environment, tiny_llama) == expected_ids
    assert "--port" in environment.run("graftwork", "serve", "--help")


@pytest.mark.full
@pytest.mark.parametrize("extra", ["all", "cuda"])
def test_an_install_from_a_git_url_generates(tmp_path, tiny_llama, expected_ids, extra):
    # Older releases of pip refuse a URL without a host.
    url = snapshot(tmp_path / "repository").as_uri().replace("file://", "file://localhost")
    members = installed_with(extra)
    environment = Environment(tmp_path / "user", members, BUILD_TOOLS)
    environment.install(f"graftwork[{extra}] @ git+{url}")
    assert generate(environment, tiny_llama, device="cpu") == expected_ids
    listing = environment.run("graftwork", "plugins")
    plugins = {member.name for member in members} - LIBRARIES
    assert {name for name in MEMBERS if name in listing} - LIBRARIES == plugins


@pytest.mark.full
@pytest.mark.parametrize("vendor", ["rocm", "npu", "xpu", "hpu"])
def test_a_vendors_package_installs_alone_and_explains_itself(tmp_path, wheels, vendor):
    names = [
        "graftwork-core",
        *(f"graftwork-hardware-{n}" for n in ("accelerator", "host", vendor)),
    ]
    environment = from_wheels(tmp_path, wheels, names)
    report = json.loads(environment.run("graftwork", "plugins", "--json"))
    [platform] = [each for each in report["providers"] if each["kind"] == "platform"]
    assert (platform["name"], report["failed"]) == (vendor, [])
    assert "not yet run on hardware" in platform["summary"]
    if platform["usable"]:
        pytest.skip(f"This machine has {vendor}.")
    assert platform["reason"] in environment.run("graftwork", "plugins")
    assert platform["reason"] in report["defaults"]["platform"]["reason"]
