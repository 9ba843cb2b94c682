"""Models that take images give what transformers does, however their requests are scheduled."""

import copy
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from graftwork import Engine
from tests.support.adapters import Tuned
from tests.support.checkpoints import edit_config, edit_weights
from tests.support.engines import PLATFORMS
from tests.support.loading import outputs
from tests.support.packers import write_quantized
from tests.support.parity import open_engine
from tests.support.vision import (
    FAMILIES,
    VisionReference,
    assert_images_repeat_to_the_bit,
    mixed_prompts,
    picture,
)

on_every_platform = pytest.mark.parametrize("platform", PLATFORMS)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def reference(vision_reference, family):
    return vision_reference(family)


@pytest.fixture
def start(vision_model, family):
    return lambda platform="cpu", **options: open_engine(
        vision_model(family), platform, skip_tokenizer_init=False, grammar_backend="none", **options
    )


@pytest.fixture
def encoded(monkeypatch):
    """Grows by one each time that a tower runs."""
    from graftwork_models_vision.towers import PixelScaling

    runs, scale = [], PixelScaling.__call__
    monkeypatch.setattr(PixelScaling, "__call__", lambda *given: runs.append(1) or scale(*given))
    return runs


@on_every_platform
def test_batched_with_text_and_chunked_inside_images(start, reference, platform, encoded):
    with start(platform, chunked_prefill_size=7, page_size=4) as (engine, counters):
        encoded.clear()
        reference.check(engine, mixed_prompts(), logprob_start_len=0)
        assert len(encoded) == 5
        assert not counters or counters.overlapped_replays


@pytest.mark.parametrize("platform", ["cpu", pytest.param("deferred", marks=pytest.mark.full)])
def test_with_drafts(start, reference, vision_model, family, platform):
    drafting = {"speculative_draft_model_path": vision_model(family), "speculative_adaptive": False}
    with start(platform, speculative_algorithm="STANDALONE", **drafting) as (engine, _):
        metas = reference.check(engine, mixed_prompts(), new_tokens=12)
    assert all(meta["spec_verify_ct"] for meta in metas)
    assert max(meta["spec_accept_length"] for meta in metas) > 2


@on_every_platform
def test_retracted(start, reference, platform):
    prompts = [(f"{index}<image>?", [picture(index, 48, 16)]) for index in range(3)]
    room = 3 * len(reference.read(*prompts[0])) + 14
    pool = {"max_total_tokens": room, "schedule_conservativeness": 0, "page_size": 2}
    with start(platform, **pool) as (engine, _):
        metas = reference.check(engine, prompts, new_tokens=16)
        assert sum(meta["num_retractions"] for meta in metas) > 0


@pytest.mark.parametrize(("platform", "page_size"), [("cpu", 1), ("deferred", 8)])
def test_the_cache_tells_images_apart(start, reference, platform, page_size, encoded):
    lead, original = "Sixteen tokens.", picture(0)
    retouched = original.copy()
    retouched.paste("white", (30, 24, 40, 32))

    def ask(image, question="Why?"):
        encoded.clear()
        [meta] = reference.check(engine, [(f"{lead}<image>{question}", [image])])
        return meta["cached_tokens"], len(encoded)

    with start(platform, page_size=page_size) as (engine, _):
        through_image = len(reference.read(f"{lead}<image>", [original]))
        assert ask(original) == (0, 1)
        assert ask(retouched) == (16, 1)
        assert ask(original.copy(), "How?") == (through_image // page_size * page_size, 0)
        # Requests that arrive together share what they can, and no more.
        pair = [(f"{lead}<image>, <image>", [original, last]) for last in (original, retouched)]
        reference.check(engine, pair * 2)


def test_the_host_tier_tells_images_apart(start, reference):
    def from_host(seed):
        [meta] = reference.check(engine, [("Sixteen tokens.<image>Why?", [picture(seed)])])
        engine.generate(input_ids=[5 + seed] * 120, sampling_params={"max_new_tokens": 1})
        return meta["cached_tokens_details"]["host"]

    options = {"enable_hicache": True, "hicache_ratio": 8, "max_total_tokens": 121, "page_size": 1}
    with start("cpu", **options) as (engine, _):
        assert from_host(0) < from_host(1) <= 16 < from_host(0)


@pytest.mark.full
@pytest.mark.parametrize("layout", [{"tp_size": 3}, {"pp_size": 2}], ids=["tp", "pp"])
def test_split_over_ranks(start, reference, family, vision_model, tmp_path, layout):
    other = shutil.copytree(vision_model(family), tmp_path / "other")
    edit_weights(other, lambda old: {name: -w if "patch" in name else w for name, w in old.items()})
    with start(in_process=False, chunked_prefill_size=40, **layout) as (engine, _):
        reference.check(engine, mixed_prompts(), logprob_start_len=0)
        samples = engine.generate("<image>", {"n": 3, "temperature": 0}, image_data=picture(9))
        assert len({sample["text"] for sample in samples}) == 1
        assert engine.update_weights_from_disk(other)[0]
        VisionReference(other).check(engine, mixed_prompts()[:1])


def test_bits_are_the_same_alone_batched_and_cached(start):
    with start(enable_deterministic_inference=True, chunked_prefill_size=11) as (engine, _):
        assert_images_repeat_to_the_bit(engine)


def test_new_weights_encode_images_anew(start, reference, family, vision_model, tmp_path):
    other = shutil.copytree(vision_model(family), tmp_path / "other")
    edit_weights(other, lambda old: {name: -w if "patch" in name else w for name, w in old.items()})
    with start() as (engine, _):
        reference.check(engine, mixed_prompts()[:1])
        assert engine.update_weights_from_disk(other)[0]
        VisionReference(other).check(engine, mixed_prompts()[:1])


def test_without_its_tower_a_model_serves_text(start, reference):
    with start(enable_multimodal=False) as (engine, _):
        reference.check(engine, [("No image here", [])])
        assert not engine.model_info.takes_images
        with pytest.raises(ValueError, match="ForConditionalGeneration for text only"):
            engine.generate("<image>", image_data=picture(0))


def test_with_a_quantized_language_model(start, reference):
    with start(quantization="w8a8_int8") as (engine, _):
        reference.check(engine, mixed_prompts()[:1], tolerance=0.3)


def test_a_checkpoint_whose_tower_is_quantized_too(vision_model, tmp_path):
    pattern = r"(proj|fc\d)\.weight$"
    packed, unpacked = write_quantized(vision_model("idefics3"), tmp_path, "fp8-rows", pattern)
    with open_engine(packed, "cpu", skip_tokenizer_init=False) as (engine, _):
        VisionReference(unpacked).check(engine, mixed_prompts()[:1])
        expected = outputs(engine)
    Path(packed, "preprocessor_config.json").unlink()
    with open_engine(packed, "cpu", disable_multimodal=True) as (engine, _):
        assert [entry[1] for entry in outputs(engine)] == [entry[1] for entry in expected]


def test_the_sizes_can_be_overridden(start, family):
    smaller = {"max_pixels": 256} if family == "qwen2_5_vl" else {"do_image_splitting": False}
    with start(json_model_override_args={"image_processor": smaller}) as (engine, _):
        result = engine.generate("<image>", {"max_new_tokens": 1}, image_data=picture(0, 64, 64))
    assert result["meta_info"]["prompt_tokens"] == 1 + (4 if family == "qwen2_5_vl" else 9 + 3)


def test_an_added_rope_scaling_reaches_the_language_model(start, family, vision_model, tmp_path):
    scaling = {"rope_type": "linear", "factor": 4.0}
    scaled = shutil.copytree(vision_model(family), tmp_path / "scaled")
    text = json.loads(Path(scaled, "config.json").read_bytes())["text_config"]
    text["rope_parameters"] |= scaling
    edit_config(scaled, text_config=text)
    with start(json_model_override_args={"rope_scaling": scaling}) as (engine, _):
        VisionReference(scaled).check(engine, mixed_prompts()[:1])
    inner = {"text_config": {"rope_parameters": text["rope_parameters"]}}
    with start(json_model_override_args=inner) as (engine, _):
        VisionReference(scaled).check(engine, mixed_prompts()[:1])


def test_smolvlm_is_an_idefics3(vision_model, vision_reference):
    with open_engine(vision_model("smolvlm"), "cpu", skip_tokenizer_init=False) as (engine, _):
        assert engine.model_info.architecture == "SmolVLMForConditionalGeneration"
        vision_reference("smolvlm").check(engine, mixed_prompts()[:3])


def test_qwen_in_its_published_layout(vision_model, vision_reference, tmp_path):
    path = shutil.copytree(vision_model("qwen2_5_vl"), tmp_path / "published")
    text = json.loads(Path(path, "config.json").read_bytes())["text_config"]
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    text |= {"model_type": "qwen2_5_vl", "rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    edit_config(path, drop=["text_config"], **text)
    renamed = lambda name: name.replace("model.visual", "visual").replace("language_model.", "")  # noqa: E731
    edit_weights(path, lambda old: {renamed(name): tensor for name, tensor in old.items()})
    settings = Path(path, "preprocessor_config.json")
    values = json.loads(settings.read_bytes())
    del values["size"]
    settings.write_text(json.dumps(values | {"min_pixels": 256, "max_pixels": 4096}))
    with open_engine(str(path), "cpu", skip_tokenizer_init=False) as (engine, _):
        vision_reference("qwen2_5_vl").check(engine, mixed_prompts())


@pytest.mark.full
def test_real_smolvlm_on_two_images_in_another_process():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    circle, square = Image.new("RGB", (640, 150), "white"), Image.new("RGB", (140, 600), "white")
    ImageDraw.Draw(circle).ellipse((260, 15, 380, 135), "red")
    ImageDraw.Draw(square).rectangle((15, 245, 125, 355), "blue")
    reference = VisionReference(name)

    def chat(question, *images):
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        render = reference.tokenizer.apply_chat_template
        return render(messages, add_generation_prompt=True, tokenize=False), list(images)

    question = "What colour is the shape?"
    prompts = [chat(question, circle), chat(question, square), chat("Compare.", circle, square)]
    options = {"dtype": "float32", "device": "cpu", "chunked_prefill_size": 200}
    with Engine(model_path=name, max_total_tokens=4096, **options) as engine:
        metas = reference.check(engine, prompts, new_tokens=10)
    red, blue, _ = (
        reference.tokenizer.decode([entry[1] for entry in meta["output_token_logprobs"]]).lower()
        for meta in metas
    )
    assert "red" in red
    assert "blue" in blue


@pytest.mark.full
def test_with_an_adapter(start, reference, tmp_path):
    adapted = copy.copy(reference)
    tuned = Tuned(reference, tmp_path / "text", target_modules=r".*(language|text)_model.*_proj")
    adapted.model = tuned.model
    tower = Tuned(reference, tmp_path / "tower", target_modules="all-linear")
    with start(lora_paths={"text": tuned.path}, chunked_prefill_size=7) as (engine, _):
        adapted.check(engine, mixed_prompts(), lora_path="text")
        reference.check(engine, mixed_prompts())
        assert "Left over" in engine.load_lora_adapter("tower", tower.path).error_message
