"""Every call that a platform makes fits the signature in its vendor's published source.

torch has the Python side of `torch.cuda`, which ROCm shares, and of `torch.xpu` in every build.
Gaudi's bridge is on no public package index, so its calls are not checked.
"""

import ast
import inspect
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from graftwork_hardware_accelerator.collectives import registered_group
from tests.hardware.exercise import build, exercise, exercise_ascend
from tests.support.outside_tools import CACHE

TORCH = Path(torch.__file__).parent
TORCH_NPU = "2.13.0"


def signature(function):
    """That of a parsed function, with no defaults' values."""
    given, Parameter = function.args, inspect.Parameter
    bare = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(bare) - len(given.defaults)) + given.defaults
    groups = {
        Parameter.POSITIONAL_OR_KEYWORD: zip(bare, defaults, strict=True),
        Parameter.KEYWORD_ONLY: zip(given.kwonlyargs, given.kw_defaults, strict=True),
    }
    return inspect.Signature(
        Parameter(argument.arg, kind, default=default or Parameter.empty)
        for kind, pairs in groups.items()
        for argument, default in pairs
        if argument.arg not in ("self", "cls")
    )


def signatures(*files):
    """Of the functions, classes and `Class.method`s."""
    found = {}
    for node in (node for file in files for node in ast.parse(file.read_text("utf-8")).body):
        if isinstance(node, ast.FunctionDef):
            found[node.name] = signature(node)
        for method in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(method, ast.FunctionDef):
                is_constructor = method.name in ("__new__", "__init__")
                name = node.name if is_constructor else f"{node.name}.{method.name}"
                found[name] = signature(method)
    return found


def check_calls(calls, folder, others):
    """`folder` is the module shaped like `torch.cuda`, and `others` the signatures beside it."""
    names = ("__init__", "graphs", "memory", "streams", "utils")
    files = [file for name in names if (file := folder / f"{name}.py").exists()]
    known, exports = signatures(*files) | others, files[0].read_text("utf-8")
    assert len(calls) > 30
    for name, arguments, keywords in calls:
        name = re.sub(r"^Graph\b", f"{folder.name.upper()}Graph", name)
        assert "." in name or f'"{name}"' in exports, name
        known[name].bind(*arguments, **keywords)


@pytest.mark.parametrize(("vendor", "module"), [("cuda", "cuda"), ("rocm", "cuda"), ("xpu", "xpu")])
def test_calls_fit_torch(device, vendor, module, tmp_path):
    exercise(build(vendor))
    stubs = (TORCH / "_C/__init__.pyi").read_text("utf-8")
    (tmp_path / "C.pyi").write_text("".join(re.findall(r"def _\w+_endAllocateToPool.*\n", stubs)))
    native = {f"_C.{name}": each for name, each in signatures(tmp_path / "C.pyi").items()}
    check_calls(device.calls, TORCH / module, native)


def test_the_xccl_group_is_made_as_torch_declares(device, monkeypatch):
    declared = signatures(TORCH / "_C/_distributed_c10d.pyi")["ProcessGroupXCCL"]

    def xccl(*arguments):
        return declared.bind(*arguments).arguments

    xccl.Options = dict
    monkeypatch.setattr(torch.distributed, "ProcessGroupXCCL", xccl, raising=False)
    group = build("xpu").process_group("ours", 1, 4)
    assert group == {"store": "ours", "rank": 1, "size": 4, "options": {}}


@pytest.fixture
def torch_npu(tmp_path):
    """Its Python source. Importing it would need CANN."""
    folder = CACHE / f"torch-npu-{TORCH_NPU}"
    if not any(folder.glob("*.whl")):
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder]
        pip += ["--python-version=3.11", "--platform=manylinux_2_28_x86_64"]
        subprocess.run([*pip, f"torch-npu=={TORCH_NPU}"], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path, [name for name in wheel.namelist() if name.endswith(".py")])
    return tmp_path / "torch_npu"


def documented(file, name):
    """An operator's signature, from the schema in its docstring."""
    [text] = re.findall(rf"^{re.escape(name)}(\(Tensor .*)", file.read_text("utf-8"), re.MULTILINE)
    Parameter = inspect.Parameter
    return inspect.Signature(
        Parameter(
            each.name,
            Parameter.KEYWORD_ONLY if each.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=None if each.has_default_value() else Parameter.empty,
        )
        for each in torch._C.parse_schema(f"op{text}").arguments
    )


@pytest.mark.full
def test_calls_fit_torch_npu(device, torch_npu):
    platform = build("npu")
    exercise(platform)
    exercise_ascend(platform)
    atb = torch_npu / "op_plugin/atb"
    operators = {
        "torch_npu.atb._npu_paged_attention_v2": atb / "_atb_api_docs.py",
        "torch_npu.npu_fused_infer_attention_score": torch_npu / "_op_plugin_docs.py",
    }
    assert operators.keys() <= {name for name, *_ in device.calls}
    others = {name: documented(file, name) for name, file in operators.items()}
    others |= {f"_atb_ops.{name}": each for name, each in signatures(atb / "_atb_ops.py").items()}
    # This one is compiled, so the package's own call stands for its signature.
    assert "_npu_endAllocateToPool(device, mem_pool)" in read(torch_npu / "npu/_graph_tree.py")
    others["_C._npu_endAllocateToPool"] = inspect.signature(lambda device, mem_pool: None)
    check_calls(device.calls, torch_npu / "npu", others)

    assert "device_prop.total_memory" in read(torch_npu / "npu/__init__.py")
    registration = read(torch_npu / "_init/registry/distributed.py")
    assert re.search(r'register_backend\(\s*"hccl",[^"]*extended_api=True', registration)
    read_options = set(re.findall(r"dist_backend_opts\.(\w+)", registration))
    source = inspect.getsource(registered_group)
    assert [name for name in read_options if f"options.{name}" not in source] == []


def read(file):
    return file.read_text("utf-8")
