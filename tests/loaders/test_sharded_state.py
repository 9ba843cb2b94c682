"""`graftwork shard`, and the loader for what it writes."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from graftwork.api import ConfigurationError
from graftwork.cli import main
from tests.support.checkpoints import write_checkpoint
from tests.support.encoders import Checkpoint
from tests.support.engines import small_engine
from tests.support.gguf_files import Type, convert, write_gguf
from tests.support.loading import behaviour, outputs, shard
from tests.support.packers import FORMATS, write_quantized
from tests.support.parity import branching_prompts, check_greedy
from tests.support.quantized import WIDE
from tests.support.ranks import open_ranks
from tests.support.reference import Reference
from tests.support.vision import FAMILIES, VisionReference, mixed_prompts, write_vision_model


@pytest.fixture(scope="module")
def packed(tiny_llama, tmp_path_factory):
    return shard(tiny_llama, tmp_path_factory.mktemp("packed"), "--quantization", "fp8")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma2", {}),  # Its norms gain one as they load, and its embeddings are tied.
        ("gpt_oss", {"quantization": "fp8"}),  # Its experts are transposed and reordered.
        pytest.param("llama", {"load_format": "bitsandbytes"}, marks=pytest.mark.full),
        pytest.param("gpt2", {"chat_template": "chatml"}, marks=pytest.mark.full),
        pytest.param("mixtral", {"model_impl": "transformers"}, marks=pytest.mark.full),
    ],
)
def test_it_behaves_like_its_source_and_like_its_own_copy(variant, tmp_path, name, options):
    source = shutil.copytree(variant(name), tmp_path / "source")
    expected = behaviour(source, **options)
    flags = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
    first = shard(source, tmp_path / "first", *flags)
    shutil.rmtree(source)
    assert behaviour(shard(first, tmp_path / "second")) == expected


@pytest.mark.full
def test_each_rank_reads_its_own_files(variant, tmp_path):
    source, layout = variant("gpt_oss"), {"tp_size": 2, "pp_size": 2}
    state = shard(source, tmp_path / "state", "--tp-size=2", "--pp-size=2")
    with open_ranks(state, **layout) as engine:
        check_greedy(engine, Reference(source), branching_prompts()[:3], 4)
        assert engine.update_weights_from_disk(state)[0]
        success, message, _ = engine.update_weights_from_disk(shard(source, tmp_path / "whole"))
        assert not success
        assert "saved for tp_size=1 and pp_size=1" in message
        check_greedy(engine, Reference(source), branching_prompts()[:1], 4)


def test_experts_on_other_ranks_are_refused(variant, tmp_path, capsys):
    flags = [f"--model={variant('mixtral')}", "--device=cpu", "--tp-size=2", "--ep-size=2"]
    assert main(["shard", str(tmp_path / "state"), *flags])
    assert "Leave out ep_size" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_an_encoder_keeps_its_pooling(tmp_path):
    source = Checkpoint(tmp_path / "source", "bert")
    source.add_modules(("Pooling", {"pooling_mode": "max"}))
    vectors = []
    for path in (source.path, shard(source.path, tmp_path / "state")):
        with small_engine(path) as engine:
            vectors.append(engine.encode("Some text")["embedding"])
    assert vectors[0] == vectors[1]


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_a_vision_model_keeps_its_processor(tmp_path, family):
    source = write_vision_model(tmp_path / "source", family)
    with small_engine(shard(source, tmp_path / "state"), dtype="float32") as engine:
        VisionReference(source).check(engine, mixed_prompts())
    with small_engine(tmp_path / "state", disable_multimodal=True) as engine:
        assert outputs(engine)


def test_a_gguf_file_brings_its_blocks_and_its_tokenizer(tiny_llama, tmp_path):
    file = write_gguf(tmp_path / "model.gguf", *convert(tiny_llama, lambda name: Type.Q4_0))
    assert behaviour(shard(file, tmp_path / "state")) == behaviour(file)


@pytest.mark.full
@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint_keeps_its_layout(tmp_path, name):
    plain = write_checkpoint(tmp_path / "plain", tokenizer=False, **WIDE)
    (tmp_path / "source").mkdir()
    source, _ = write_quantized(plain, tmp_path / "source", name)
    state = shard(source, tmp_path / "state", "--skip-tokenizer-init")
    assert behaviour(state, skip_tokenizer_init=True) == behaviour(source, skip_tokenizer_init=True)


@pytest.mark.full
def test_a_quantizations_own_options_are_kept(tiny_llama, tmp_path):
    state = shard(tiny_llama, tmp_path / "state", "--modelopt-quant=nvfp4")
    assert behaviour(state) == behaviour(tiny_llama, modelopt_quant="nvfp4")


def test_packed_weights_stay_packed_and_need_no_flag(tiny_llama, packed):
    stored = load_file(packed / "rank-0/part-00000.safetensors")
    assert stored["model.layers.0.mlp.up_proj.weight:codes"].dtype == torch.uint8
    assert "model.layers.0.mlp.up_proj.weight" not in stored
    with small_engine(packed) as engine:
        info = engine.get_server_info()
        assert (info["load_format"], info["quantization"]) == ("sharded_state", "fp8")
        assert outputs(engine) == behaviour(tiny_llama, quantization="fp8")[0]
        assert engine.update_weights_from_disk(packed)[0]


def test_other_providers_are_refused(tiny_llama, packed):
    for options in ({"quantization": "w8a8_int8"}, {"model_impl": "transformers"}):
        with pytest.raises(ConfigurationError, match=f"Leave {next(iter(options))} unset"):
            small_engine(packed, **options)
    with small_engine(tiny_llama, quantization="w8a8_int8") as engine:
        assert "another model_impl or quantization" in engine.update_weights_from_disk(packed)[1]


def test_it_keeps_the_stored_type_the_eos_list_and_overrides(tmp_path):
    source = write_checkpoint(tmp_path / "source", tokenizer=False, vocab_size=9000)
    (tmp_path / "source/generation_config.json").write_text('{"eos_token_id": [3, 4], "top_k": 0}')
    override = '--json-model-override-args={"dtype": "bfloat16", "max_position_embeddings": 99}'
    state = shard(source, tmp_path / "state", override, "--skip-tokenizer-init", "--part-mb=1")
    parts = sorted(state.glob("rank-0/*"))
    assert len(parts) == 3
    assert {t.dtype for part in parts for t in load_file(part).values()} == {torch.bfloat16}
    assert {part.stat().st_mode for part in parts} == {(state / "config.json").stat().st_mode}
    with small_engine(state, skip_tokenizer_init=True) as engine:
        assert engine.model_info.context_length == 99
        assert engine.model_info.sampling_defaults == {"top_k": -1}
        for eos in (3, 4, 257):
            result = engine.generate(input_ids=[1], sampling_params={"logit_bias": {eos: 100}})
            assert result["meta_info"]["finish_reason"]["matched"] == eos


def test_a_failure_leaves_nothing_and_nothing_is_overwritten(copy, tmp_path, monkeypatch, capsys):
    def no_room(*_):
        raise OSError("No space left on device")

    line = ["--model", str(copy), "--device", "cpu"]
    assert main(["shard", str(copy), *line]) == 2
    assert "exists already" in capsys.readouterr().err
    monkeypatch.setattr("safetensors.torch.save_file", no_room)
    assert main(["shard", str(tmp_path / "state"), *line]) == 1
    assert "No space left" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [copy]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has version 2"),
        ({"ranks": [[], []]}, "for tp_size=2 and pp_size=1"),
        ({"pp_size": 2}, "a stage lacks some ranks"),
        ({"ranks": [["../x"]]}, "outside the checkpoint"),
        ({"model_impl": 3}, "not valid"),
    ],
)
def test_a_manifest_that_cannot_be_followed(packed, tmp_path, change, message):
    file = shutil.copytree(packed, tmp_path / "state") / "sharded_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ConfigurationError, match=message):
        small_engine(file.parent)


def test_version_1_still_opens_and_is_what_is_written(tmp_path):
    """Never edit this state. A change that fails here needs a new version, and both readers."""
    config = {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 32,
        "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
        "num_attention_heads": 1, "max_position_embeddings": 32, "tie_word_embeddings": True,
    }  # fmt: skip
    manifest = {
        "version": 1,
        "ranks": [["rank-0/part-00000.safetensors"]],
        "model_impl": "llama",
        "quantization": "fp8",
        "quantization_options": {},
        "source_quantization": {},
        "source_tensors": {},
        "pooling": None,
    }
    layer, eye = "model.layers.0", torch.eye(32)
    tensors = {"model.embed_tokens.weight": eye}
    for norm in ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        tensors[f"{norm}.weight"] = torch.ones(32)
    # The MLP alone has weights, and maps each token to the next. 0x38 is 1.0 in E4M3.
    matrices = {f"self_attn.{name}": 0 * eye for name in "qkvo"}
    matrices |= {"mlp.gate": eye, "mlp.up": eye, "mlp.down": eye.roll(1, 0)}
    for name, matrix in matrices.items():
        tensors[f"{layer}.{name}_proj.weight:codes"] = (matrix * 0x38).to(torch.uint8)
        tensors[f"{layer}.{name}_proj.weight:scales"] = torch.full((32, 1), 0.5)
    (state := tmp_path / "state").joinpath("rank-0").mkdir(parents=True)
    (state / "config.json").write_text(json.dumps(config))
    (state / "sharded_state.json").write_text(json.dumps(manifest))
    save_file(tensors, state / manifest["ranks"][0][0])

    tokens, _ = behaviour(state, skip_tokenizer_init=True)
    assert [token[1] for token in tokens] == list(range(9, 17))
    again = shard(state, tmp_path / "again", "--skip-tokenizer-init")
    assert json.loads((again / "sharded_state.json").read_text()) == manifest | {"pp_size": 1}
    torch.testing.assert_close(load_file(again / manifest["ranks"][0][0]), tensors, rtol=0, atol=0)
