"""Requests with every mix of a run's grammar, adapters and images, and what their answers show."""

import itertools
from dataclasses import dataclass, replace

from tests.support.answers import Alternation, answers, assert_answers
from tests.support.speculation import count_drafts
from tests.support.vision import picture

NEW_TOKENS = 16
GRAMMAR = Alternation(repeats=7)


@dataclass(frozen=True)
class Case:
    seed: int
    text: str
    grammar: Alternation | None
    lora: str | None
    images: int | None
    """The seed of its picture."""
    following: tuple[int, ...] = ()

    @property
    def greedy(self):
        return bool(self.seed % 3)

    @property
    def pictures(self):
        return [] if self.images is None else [picture(self.images, 24, 16)]

    @property
    def parameters(self):
        # Without top_k a draw could be an image's placeholder, which transformers can't read.
        sampling = {"temperature": 0} if self.greedy else {"top_k": 2, "sampling_seed": self.seed}
        ending = {"regex": self.grammar.regex} if self.grammar else {"ignore_eos": True}
        return {"max_new_tokens": NEW_TOKENS, **sampling, **ending}

    def prompt(self, reference):
        """The reference then also holds its pictures."""
        if not hasattr(reference, "read"):
            return [*self.text.encode(), *self.following]
        return [*reference.read(self.text, self.pictures), *self.following]


class Traffic:
    def __init__(self, engine, run, references):
        self._engine, self._run, self._references = engine, run, references
        self.answered = []

    def first_turns(self):
        """Alike but for what must keep their KV apart."""
        run = self._run
        mixes = itertools.product(
            [1, 2, None] if "images" in run else [None],
            self._references if "lora" in run else [None],
            [GRAMMAR, None] if "grammar" in run else [None],
        )
        mixes = list(mixes)
        mixes *= -(-10 // len(mixes))
        return [
            Case(seed, f"Shared text{'<image>' * bool(image)}, then {seed:x}", grammar, lora, image)
            for seed, (image, lora, grammar) in enumerate(mixes)
        ]

    def second_turn(self, case, result):
        """It ends as the first did, so the answer to that is a good guess."""
        return replace(case, following=(*result["output_ids"], *case.text[-3:].encode()))

    def send(self, cases):
        """As one batch, of which every answer must be the reference's."""
        run = self._run
        given = {"lora_path": [case.lora for case in cases]} if "lora" in run else {}
        if "images" in run:
            given["image_data"] = [case.pictures for case in cases]
        if run.get("policy") == "priority":
            given["priority"] = [case.seed % 3 * 20 for case in cases]
        results = self._engine.generate(
            input_ids=[case.prompt(self._references[None]) for case in cases],
            sampling_params=[case.parameters for case in cases],
            return_logprob=True,
            **given,
        )
        for case, result in zip(cases, results, strict=True):
            length = 2 * case.grammar.repeats + 1 if case.grammar else NEW_TOKENS
            assert len(result["output_ids"]) == length, case
            self._compare(assert_answers, case, result, self._references)
            self.answered.append((case, result))
        return results

    def differs_from(self, references, **changes):
        """Whether some answer would be wrong with other references, or for another request."""
        return not all(
            self._compare(answers, replace(case, **changes), result, references)
            for case, result in self.answered
            if all(getattr(case, field) for field in changes)
        )

    def effects(self, feature=None):
        """Of the engine, on all requests or on those that have `feature`."""
        results = [r for case, r in self.answered if not feature or getattr(case, feature)]
        metas = [result["meta_info"] for result in results]
        tiers = [m.get("cached_tokens_details") or {"device": m["cached_tokens"]} for m in metas]
        seen = {
            "cache": any(found["device"] for found in tiers),
            "tier": any(found.get("host") for found in tiers),
            "speculation": all(count_drafts(results)),
            "retraction": any(meta["num_retractions"] for meta in metas),
        }
        return {effect for effect, was_seen in seen.items() if was_seen}

    @staticmethod
    def _compare(compare, case, result, references):
        reference = references[case.lora]
        prompt = case.prompt(reference)
        return compare(reference, prompt, result, grammar=case.grammar, greedy=case.greedy)
