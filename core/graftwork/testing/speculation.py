"""The suite for proposers. They depend on a target and its pages, so it runs an engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from graftwork.frontend.engine import Engine
from graftwork.testing.base import Contract

_PROMPTS = [[5, 6, 7, 8] * 3, [5, 6, 7, 8] * 2 + [9] * 9, [3], [*range(20, 40)] * 2]
_LENGTHS = [24, 2, 13, 7]


class ProposerContract(Contract):
    """Also give it a `checkpoints` fixture.

    The outputs are made of the ids 5 and 6. With its `options`, it must draft for one of them.
    """

    kind = "proposer"

    @pytest.fixture
    def checkpoints(self) -> Mapping[str, str]:
        """`model_path`, a small model of 64 tokens or more, and any options that name files."""
        raise NotImplementedError("Override the checkpoints fixture.")

    def test_it_drafts_within_its_limits_and_changes_nothing(
        self, checkpoints: Mapping[str, str]
    ) -> None:
        """Rows change hands, and the second round finds its prompts in the cache."""
        with self._engine({"model_path": checkpoints["model_path"]}) as plain:
            expected = [result["output_ids"] for result in _generate(plain)]
        pinned = {"speculative_num_steps": 3, "speculative_adaptive": False}
        options = {**pinned, **self.options, **checkpoints, "speculative_algorithm": self.provider}
        with self._engine(options) as engine:
            for _ in range(2):
                results = _generate(engine)
                assert [result["output_ids"] for result in results] == expected
                has_drafted = any("spec_verify_ct" in result["meta_info"] for result in results)
                assert has_drafted, "Give it options with which it drafts after the ids 5 and 6."

    def _engine(self, options: Mapping[str, Any]) -> Engine:
        return Engine(
            **options,
            plugins=self.plugins,
            device=self.device,
            dtype="float32",
            in_process=True,
            skip_tokenizer_init=True,
            max_running_requests=3,
            max_total_tokens=1024,
        )


def _generate(engine: Engine) -> Sequence[dict[str, Any]]:
    # The bias makes any model repeat itself, so that a proposer which copies has something to find.
    common = {"ignore_eos": True, "sampling_seed": 1, "logit_bias": {5: 30.0, 6: 30.0}}
    parameters = [
        common | {"max_new_tokens": length, "temperature": index % 2}
        for index, length in enumerate(_LENGTHS)
    ]
    return list(engine.generate(input_ids=_PROMPTS, sampling_params=parameters))
