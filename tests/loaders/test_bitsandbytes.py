"""Checkpoints packed by bitsandbytes, against the weights that it unpacks from them."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file

from graftwork.api import ConfigurationError, Matrix
from graftwork.testing import QuantizationContract
from graftwork_quantization_bitsandbytes import four_bits
from tests.support.checkpoints import edit_config, edit_weights, write_checkpoint
from tests.support.engines import small_engine
from tests.support.offline import import_bitsandbytes
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.reference import Reference

PROMPTS = branching_prompts()[:3]
NF4 = {"quant_type": "nf4", "compress_statistics": False}
NESTED = {"quant_type": "nf4", "compress_statistics": True}
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def bnb():
    return import_bitsandbytes()


@pytest.fixture
def pack(bnb, tmp_path):
    """Gives a packed and an unpacked copy of a checkpoint. Without options, it packs LLM.int8."""

    def one(weight, options):
        if options:
            layer = bnb.nn.Linear4bit(*weight.T.shape, bias=False)
            layer.weight = bnb.nn.Params4bit(weight, module=layer, **options).to("cpu")
            # As one row, since its AVX-512 code misreads blocks that span two.
            state = copy.copy(layer.weight.quant_state)
            state.shape = (weight.numel(),)
            plain = bnb.functional.dequantize_4bit(layer.weight.data, state).view_as(weight)
            assert (plain - weight).norm() < 0.15 * weight.norm()
        else:
            layer = bnb.nn.Linear8bitLt(*weight.T.shape, bias=False, has_fp16_weights=False)
            layer.weight = bnb.nn.Int8Params(weight, requires_grad=False).to("cpu")
            plain = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        return layer.state_dict(), plain

    def pack(source, skip=("gate.weight",), **options):
        unpacked = {}

        def packed(weights):
            for name, weight in list(weights.items()):
                if weight.dim() == 2 and ".layers." in name and not name.endswith(skip):
                    state, unpacked[name] = one(weight.clone(), options)
                    weights |= {name.removesuffix("weight") + key: t for key, t in state.items()}
            return weights

        paths = [str(shutil.copytree(source, tmp_path / name)) for name in ("packed", "plain")]
        edit_weights(paths[0], packed)
        edit_weights(paths[1], lambda weights: weights | unpacked)
        kind = {"bnb_4bit_quant_type": options.get("quant_type", "fp4")}
        bits = {"load_in_4bit": bool(options), "load_in_8bit": not options}
        edit_config(paths[0], quantization_config={"quant_method": "bitsandbytes"} | kind | bits)
        return paths

    return pack


@pytest.mark.parametrize(
    ("family", "values", "options"),
    [
        ("llama", {}, NF4 | {"skip": "k_proj.weight"}),
        ("llama", {"intermediate_size": 352}, NESTED | {"quant_storage": torch.bfloat16}),
        ("qwen2", {}, {"quant_type": "fp4", "compress_statistics": True, "blocksize": 128}),
        ("llama", {"intermediate_size": 40}, NF4),
        ("llama", {"intermediate_size": 33}, NF4),
        ("mixtral", {"num_local_experts": 3}, NESTED),
        ("llama", {}, {}),
    ],
    ids=["nf4", "nested", "fp4", "narrow", "odd", "experts", "int8"],
)
def test_a_checkpoint_loads_with_no_flag(family, values, options, pack, tmp_path):
    source = write_checkpoint(tmp_path / "source", family, tokenizer=False, **values)
    packed, plain = pack(source, **options)
    with open_engine(packed, "cpu") as (engine, _):
        check_greedy(engine, Reference(plain), PROMPTS, 3)


@pytest.mark.parametrize(
    ("option", "family"), [("load_format", "llama"), ("quantization", "mixtral")]
)
def test_plain_weights_are_packed_as_the_library_does(option, family, pack, tmp_path, monkeypatch):
    monkeypatch.setattr(four_bits, "_WEIGHTS_AT_ONCE", 1280)
    source = write_checkpoint(tmp_path / "source", family, tokenizer=False)
    _, plain = pack(source, **NF4)
    with open_engine(source, "cpu", **{option: "bitsandbytes"}) as (engine, _):
        check_greedy(engine, Reference(plain), PROMPTS, 3)
        assert engine.update_weights_from_disk(source)[0]


def test_an_update_may_have_states_of_other_lengths(pack, tiny_llama, tmp_path):
    def state_lengths(weights):
        return [len(weights[name]) for name in sorted(weights) if "quant_state" in name]

    first = shutil.move(pack(tiny_llama, **NESTED)[0], tmp_path / "first")
    shutil.rmtree(tmp_path / "plain")
    other = write_checkpoint(tmp_path / "other", tokenizer=False, seed=1)
    second, plain = pack(other, **NESTED)
    weights = [load_file(f"{path}/model.safetensors") for path in (first, second)]
    assert state_lengths(weights[0]) != state_lengths(weights[1])
    with open_engine(first, "cpu") as (engine, _):
        assert engine.update_weights_from_tensor(list(weights[1].items()))[0]
        assert engine.update_weights_from_disk(second)[0]
        check_greedy(engine, Reference(plain), PROMPTS, 3)


def test_an_early_config_names_no_method(pack, tiny_llama):
    packed, plain = pack(tiny_llama)
    edit_config(packed, quantization_config={"load_in_4bit": False, "load_in_8bit": True})
    with open_engine(packed, "cpu") as (engine, _):
        check_greedy(engine, Reference(plain), PROMPTS, 3)


def test_the_flags_suit_a_packed_checkpoint_too(pack, tiny_llama):
    packed, plain = pack(tiny_llama, **NESTED)
    flags = dict.fromkeys(["load_format", "quantization"], "bitsandbytes")
    with open_engine(packed, "deferred", **flags) as (engine, _):
        check_greedy(engine, Reference(plain), PROMPTS, 3)
    edit_config(packed, quantization_config={"quant_method": "awq"})
    with pytest.raises(ConfigurationError, match="already quantized with awq"):
        small_engine(packed, skip_tokenizer_init=True, load_format="bitsandbytes")


@pytest.mark.parametrize(
    ("options", "part", "change", "message"),
    [
        (NF4, "weight.absmax", None, f"Missing: {DOWN}.weight.absmax"),
        (NF4, "weight.quant_state.bitsandbytes__nf4", None, f"Missing: {DOWN}.weight.quant_state"),
        (NF4, "weight.absmax", lambda t: t[:48], f"{DOWN}.weight has an absmax that doesn't fit"),
        (NF4, "weight", lambda t: t[1:], f"{DOWN}.weight in .* has the shape"),
        (NF4, "weight.quant_map", lambda t: -t, "quant_map that is not nf4's"),
        (NESTED, "weight.nested_absmax", None, f"Missing: {DOWN}.weight.nested_absmax"),
        ({}, "SCB", None, f"Missing: {DOWN}.SCB"),
        ({}, "weight_format", lambda t: t + 2, "tiles of one kind of GPU"),
    ],
)
def test_a_wrong_tensor_is_named(options, part, change, message, pack, tiny_llama):
    def damage(weights):
        tensor = weights.pop(f"{DOWN}.{part}")
        return weights | {f"{DOWN}.{part}": change(tensor)} if change else weights

    packed, _ = pack(tiny_llama, **options)
    edit_weights(packed, damage)
    with pytest.raises(ConfigurationError, match=message):
        small_engine(packed, skip_tokenizer_init=True)


class TestOnLoad(QuantizationContract):
    provider, tolerance = "bitsandbytes", 0.1


class TestTransposedStackOnLoad(TestOnLoad):
    matrix = Matrix(name="model.layers.0.mlp.experts.down_proj", shape=(3, 41, 96), transposed=True)

    def store(self, name, weight):
        return {name: weight.mT.contiguous()}, weight


class TestCheckpoint(QuantizationContract):
    provider, settings = "bitsandbytes", {"quant_method": "bitsandbytes"}

    @pytest.fixture(autouse=True)
    def _library(self, bnb):
        self.functional = bnb.functional

    def store(self, name, weight):
        codes, state = self.functional.quantize_4bit(weight, **NESTED)
        parts = {f"{name}.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
        return {name: codes} | parts, self.functional.dequantize_4bit(codes, state)
