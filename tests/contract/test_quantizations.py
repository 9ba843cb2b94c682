from dataclasses import replace

import pytest
import torch

from graftwork.api import Matrix
from graftwork.testing import QuantizationContract
from tests.support.packers import FORMATS


class TestFp8(QuantizationContract):
    provider, tolerance = "fp8", 0.03


class TestInt8(QuantizationContract):
    provider, tolerance = "w8a8_int8", 0.008


class TestInt4(QuantizationContract):
    provider, tolerance = "int4", 0.105


class TestMxfp4(QuantizationContract):
    provider, tolerance = "mxfp4", 0.12


class TestModelOptFp8(QuantizationContract):
    provider, tolerance = "modelopt_fp8", 0.03


class TestModelOptNvfp4(QuantizationContract):
    provider, tolerance, options = "modelopt", 0.1, {"modelopt_quant": "nvfp4"}


class TestStackedOnLoad(TestInt4):
    matrix = Matrix(name="model.layers.0.mlp.experts.down_proj", shape=(3, 40, 96))

    @pytest.fixture(autouse=True)
    def _in_several_slices(self, monkeypatch):
        monkeypatch.setattr("graftwork_quantization_standard.rounding._VALUES_AT_ONCE", 7 * 96)


class TestMxfp4Checkpoint(QuantizationContract):
    provider, settings = "mxfp4", FORMATS["mxfp4"][0]
    matrix = replace(TestStackedOnLoad.matrix, transposed=True)

    def store(self, name, weight):
        tensors, stands_for = FORMATS["mxfp4"][1](name, weight.mT)
        return tensors, stands_for.mT


def suite_for(name):
    settings, store = FORMATS[name]
    members = {"provider": settings["quant_method"], "settings": settings}
    return type("Suite", (QuantizationContract,), members | {"store": staticmethod(store)})


globals().update({f"Test[{name}]": suite_for(name) for name in FORMATS if name != "mxfp4"})


MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}},
}


class TestFp8AmongNvfp4(suite_for("modelopt-fp8")):
    settings = MIXED


class TestNvfp4AmongFp8(suite_for("modelopt-nvfp4")):
    settings = MIXED


class TestBorrowedZeroPoints(suite_for("gptq")):
    """GPTQModel subtracts the ones from whole words, so a zero point of 0 changes its neighbour."""

    def store(self, name, weight):
        tensors, stands_for = FORMATS["gptq"][1](name, weight, less=0)
        zeros, scales = (tensors[name.replace("weight", part)] for part in ("qzeros", "scales"))
        if weight.any():
            stands_for[0, :32] += (zeros[0, 0] & 15) * scales[0, 0].to(torch.float32)
            zeros[0, 0] &= ~15
        zeros -= 0x11111111
        return tensors, stands_for
