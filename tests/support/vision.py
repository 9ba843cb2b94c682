"""Small random models that take images, pictures for them, and transformers' view of both."""

import base64
import copy
import io

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_utils import load_image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.checkpoints import TINY, randomize, write_tokenizer
from tests.support.reference import LOGPROBS, TOLERANCE, Reference

FAMILIES = ("idefics3", "qwen2_5_vl")
IMAGE, IMAGE_ID = "<image>", 259
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n"
    # Like SmolVLM's first one, this shows nothing of a content that is a plain text.
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}[<image>]{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_TAGS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "patch_size": 4}
_SCALING = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}


def write_vision_model(path, family, text=(), tower=(), initialize=None):
    """`family` is a `model_type`. `text` and `tower` replace sizes."""
    text = TINY | {"pad_token_id": None} | dict(text)
    if family == "qwen2_5_vl":
        eighth = text["hidden_size"] // text["num_attention_heads"] // 8
        text["rope_parameters"] = {
            "rope_theta": 100.0,
            "mrope_section": [eighth, eighth, 2 * eighth],
        }
        own = {"depth": 3, "num_heads": 2, "window_size": 24, "fullatt_block_indexes": [1]}
        own["out_hidden_size"] = text["hidden_size"]
        cutter = Qwen2VLImageProcessorPil(patch_size=4, min_pixels=256, max_pixels=4096, **_SCALING)
    else:
        text["model_type"] = "llama"
        own = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 24}
        sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
        cutter = Idefics3ImageProcessorPil(**sizes, **_SCALING)
    values = {"text_config": text, "vision_config": _TOWER | own | dict(tower)}
    config = transformers.AutoConfig.for_model(
        family, image_token_id=IMAGE_ID, **copy.deepcopy(values)
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    (initialize or _randomize)(model)
    model.lm_head.weight.data[IMAGE_ID] = 0  # transformers can't read on after a stray placeholder.
    model.save_pretrained(path)
    cutter.save_pretrained(path)
    write_tokenizer(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.add_tokens([IMAGE, "<fake_token_around_image>", "<global-img>", *_TAGS], True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(path)
    return str(path)


def _randomize(model):
    randomize(model, 0)
    for name, parameter in model.named_parameters():
        if name.endswith(("norm1.weight", "norm2.weight", "ln_q.weight")):
            parameter.data += 1


def picture(seed, width=40, height=32):
    """Coloured blocks, which survive resizing."""
    blocks = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


class VisionReference(Reference):
    """Its prompts and pixels come from transformers' own processors."""

    def __init__(self, path, device="cpu"):
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self.model = load(path, dtype=torch.float32).to(device).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        config = self.model.config
        self._is_qwen = config.model_type == "qwen2_5_vl"
        if self._is_qwen:
            self._cutter = Qwen2VLImageProcessorPil.from_pretrained(path)
            return
        tower = config.vision_config
        self._processor = transformers.Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(path),
            self.tokenizer,
            image_seq_len=(tower.image_size // tower.patch_size // config.scale_factor) ** 2,
        )

    def read(self, text, images):
        """The prompt's ids. Its images hold for `logits` until the next call."""
        images, self._pixels = [load_image(image) for image in images], {}
        if not images:
            return self.tokenizer.encode(text)
        if not self._is_qwen:
            inputs = self._processor(text=text, images=[images], return_tensors="pt")
            self._pixels = {"pixel_values": inputs["pixel_values"]}
            return inputs["input_ids"][0].tolist()
        # Qwen's whole processor needs torchvision, for videos.
        self._pixels = dict(self._cutter(images, return_tensors="pt"))
        counts = (self._pixels["image_grid_thw"].prod(-1) // 4).tolist()
        first, *rest = text.split(IMAGE)
        spelled = (IMAGE * count + after for count, after in zip(counts, rest, strict=True))
        return self.tokenizer.encode(first + "".join(spelled))

    @torch.no_grad()
    def logits(self, token_ids):
        inputs = {"input_ids": torch.tensor([token_ids]), **self._pixels}
        if self._is_qwen:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_ID).int()
            self.model.model.rope_deltas = None
        inputs = {name: tensor.to(self.model.device) for name, tensor in inputs.items()}
        return self.model(**inputs, use_cache=False).logits[0].float().cpu()

    def check(self, engine, prompts, new_tokens=6, tolerance=TOLERANCE, **keywords):
        """Run `(text, images)` pairs as a batch, compare it all, and return each `meta_info`."""
        texts, images = zip(*prompts, strict=True)
        parameters = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        results = engine.generate(texts, parameters, image_data=images, **LOGPROBS, **keywords)
        for prompt, result in zip(prompts, results, strict=True):
            ids = self.read(*prompt)
            assert result["meta_info"]["prompt_tokens"] == len(ids)
            self.assert_matches(ids, result, tolerance=tolerance)
        return [result["meta_info"] for result in results]


def mixed_prompts():
    """Texts alone, and with one and two images of shapes that fill windows and tiles or don't."""
    return [
        ("What is <image> about?", [picture(0)]),
        ("No image here", []),
        ("<image> or <image>", [picture(1, 64, 20), picture(2, 17, 90)]),
        ("A", []),
        ("Last of all: <image>", [picture(3, 300, 260)]),
        ("Tiny <image>.", [picture(4, 3, 1)]),
    ]


def assert_images_repeat_to_the_bit(engine):
    def logprobs(prompts):
        texts, images = zip(*prompts, strict=True)
        parameters = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
        results = engine.generate(texts, parameters, image_data=images, return_logprob=True)
        return [result["meta_info"]["output_token_logprobs"] for result in results]

    alone = []
    for prompt in mixed_prompts():
        alone += logprobs([prompt])
        assert engine.flush_cache().success
    assert logprobs(mixed_prompts()) == alone
    assert logprobs(mixed_prompts()[::-1]) == alone[::-1]
