"""What is launched on a chip that lacks something. Nothing is compiled here."""

import pytest
import torch

from graftwork.api import ConfigurationError, KernelContext
from graftwork.testing.packed_kernels import PACKINGS

triton = pytest.importorskip("triton")

from graftwork_kernels_triton.device import describe  # noqa: E402
from tests.triton import compile_ahead as drive  # noqa: E402
from tests.triton.chips import CHIPS  # noqa: E402


@pytest.fixture(params=CHIPS)
def chip(request, monkeypatch):
    chip = CHIPS[request.param]
    monkeypatch.setattr(triton.runtime.driver, "_active", chip.driver())
    describe.cache_clear()
    yield chip
    describe.cache_clear()


@pytest.fixture
def launches(chip, monkeypatch):
    noted = []

    def note(kernel, *arguments, **keywords):
        noted.append({"name": kernel.__name__, "arguments": arguments, **keywords})

    monkeypatch.setattr(triton.JITFunction, "run", note)
    return noted


def kernels(**context):
    return drive.build(
        "kernels", KernelContext(platform=drive.PLATFORM, dtype=drive.DTYPE, **context)
    )


def test_launches_are_chained_only_where_the_chip_can(chip, launches):
    drive.run_blocks(deterministic=False, token_counts=(1, 9))
    drive.run_attention("decode", deterministic=False)
    drive.run_sampler()
    expected = (True, True) if chip.chains else (False, None)
    assert {(each["CHAINED"], each.get("launch_pdl")) for each in launches} == {expected}


def test_fp8_weights_are_unpacked_where_the_matrix_units_lack_e4m3(chip, launches):
    packing = drive.replace(PACKINGS["e4m3-rounding"][0], rounds_inputs=True)
    weight = drive.packed(packing, 4096, 4096)
    kernels().packed_linear(drive.empty(1000, 4096), weight, None, drive.empty(1000, 4096))
    expected = ["_round_kernel", "_matmul_kernel"] if chip.multiplies_e4m3 else ["_unpack_kernel"]
    assert [each["name"] for each in launches] == expected


def test_an_e4m3_pool_is_refused_where_it_cannot_be_converted(chip):
    assert kernels(kv_dtype=torch.float8_e5m2)
    if chip.stores_e4m3:
        assert kernels(kv_dtype=torch.float8_e4m3fn)
        return
    with pytest.raises(ConfigurationError, match="Use fp8_e5m2"):
        kernels(kv_dtype=torch.float8_e4m3fn)
    with pytest.raises(ConfigurationError, match="Use fp8_e5m2"):
        drive.run_attention("decode", deterministic=False, kv_dtype=torch.float8_e4m3fn)


def test_the_widest_program_keeps_to_1024_threads(chip, launches):
    packing = drive.replace(PACKINGS["int8-rounding"][0], rounds_inputs=True)
    weight = drive.packed(packing, 64, 32768)
    kernels().packed_linear(drive.empty(99, 32768), weight, None, drive.empty(99, 64))
    assert 512 <= max(each["num_warps"] for each in launches) * chip.target.warp_size <= 1024


def test_a_product_has_fewer_stages_in_less_shared_memory(chip, launches):
    x, weight = drive.empty(4000, 4096), drive.empty(4096, 4096)
    kernels(deterministic=True).linear(x, weight, None)
    [launch] = launches
    assert launch["num_stages"] == {227: 4, 163: 3, 99: 2, 64: 1}[chip.shared_memory // 1024]
