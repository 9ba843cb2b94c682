"""The checkpoints, adapters and drafters of the runs, each written once."""

import copy
from functools import cache

from tests.support.adapters import Tuned
from tests.support.checkpoints import randomize
from tests.support.packers import write_quantized
from tests.support.reference import Reference
from tests.support.speculation import ReferenceHead, write_near_copy, write_tame_target
from tests.support.vision import VisionReference, write_vision_model

_TEXT = r"^(?!.*(vision|visual|connector)).*"
# They change keys and values much, and the next token little enough for drafts to be accepted.
_GENTLE = {"lora_alpha": 12, "alpha_pattern": {"o_proj": 0.2, "down_proj": 0.2}}
ADAPTERS = {
    "all": {"r": 8, "target_modules": f"{_TEXT}_proj", **_GENTLE},
    "attention": {"r": 3, "target_modules": f"{_TEXT}[kvo]_proj", **_GENTLE},
    "vocabulary": {"r": 4, "lora_alpha": 0.4, "target_modules": ["embed_tokens", "lm_head"]},
}


class Models:
    """The vision models have the text model's weights, so the same drafters suit them all."""

    def __init__(self, make_folder):
        self._make_folder = make_folder
        self._text = write_tame_target(make_folder("text"))
        for name in ("_plain", "checkpoint", "references", "drafter"):
            setattr(self, name, cache(getattr(self, name)))

    def checkpoint(self, images, quantization):
        """The one to serve, and one in float32 that stands for it."""
        plain = self._plain(images)
        if not quantization:
            return plain, plain
        folder = self._make_folder(quantization)
        return write_quantized(plain, folder, quantization, rf"{_TEXT}_proj\.weight$")

    def references(self, images, quantization):
        """By adapter, with None for the base model."""
        base = (VisionReference if images else Reference)(self.checkpoint(images, quantization)[1])
        references = {None: base}
        for seed, (name, config) in enumerate(ADAPTERS.items()):
            references[name] = copy.copy(base)
            vars(references[name]).update(
                vars(Tuned(base, self._make_folder(name), seed, **config))
            )
        return references

    def drafter(self, algorithm):
        if algorithm == "STANDALONE":
            return write_near_copy(self._make_folder("draft"), self._text, noise=0.1)
        head = ReferenceHead(self._text, third=algorithm == "EAGLE3")
        head.fit(steps=80)
        return head.save(self._make_folder("head"))

    def _plain(self, images):
        if not images:
            return self._text
        text = Reference(self._text).model

        def initialize(model):
            randomize(model, 0)
            model.get_decoder().load_state_dict(text.model.state_dict(), strict=False)
            model.lm_head.load_state_dict(text.lm_head.state_dict())

        depth = {"num_hidden_layers": text.config.num_hidden_layers}
        return write_vision_model(self._make_folder(images), images, depth, initialize=initialize)
