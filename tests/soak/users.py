"""Requests of every kind. Each answer, whole or cut short, is compared with the reference."""

import json
import random

from tests.soak.world import NUM_CHECKPOINTS
from tests.support.answers import Alternation, answers
from tests.support.checkpoints import EOS_ID
from tests.support.speculation import count_drafts

TRUNKS = [random.Random(seed).choices(range(256), k=48) for seed in range(8)]
BAD = [
    ({"input_ids": [10**6]}, "vocabulary"),
    ({"input_ids": []}, "empty"),
    ({"input_ids": [5] * 600}, "600"),
    ({"input_ids": [[5, 6], [-1]]}, "vocabulary"),
    ({"input_ids": "text"}, "input_ids"),
    ({"lora_path": "absent"}, "absent"),
    ({"input_ids": [[5], [6]], "lora_path": [None, "absent"]}, "absent"),
    ({"image_data": "AAAA"}, "image"),
    ({"sampling_params": {"max_new_tokens": 400}}, "pool"),
    ({"sampling_params": {"temperature": -1}}, "temperature"),
    ({"sampling_params": {"temperatur": 1}}, "temperatur"),
    ({"sampling_params": {"regex": "(unclosed"}}, "regex"),
    ({"sampling_params": {"json_schema": '{"type": "nonsense"}'}}, "nonsense"),
]
"""Fields, and a word that their refusal must have."""


class Order:
    """A valid request, and what was true when it was made."""

    def __init__(self, world, rng):
        self._world = world
        self.prompt = rng.choice(TRUNKS)[: rng.choice([1, 16, 33, 48])]
        self.prompt += rng.choices(range(256), k=rng.choice([0, 1, 7, 30]))
        self.greedy, self.limit = rng.random() < 0.7, rng.choice([1, 3, 12, 24, 48])
        self.name = rng.choice([None, None, *world.adapters])
        self.grammar = self._grammar(rng) if rng.random() < 0.25 else None
        self.is_aborted = False
        parameters = {"max_new_tokens": self.limit, "temperature": 0 if self.greedy else 1}
        if self.grammar:
            parameters["regex"] = self.grammar.regex
        parameters |= rng.choice([{}, {}, {"n": 2}, {"stop": ["a", "Z"]}, {"top_p": 0.8}])
        serial = next(world.serials)
        self.body = {
            "input_ids": self.prompt,
            "sampling_params": parameters,
            "lora_path": self.name,
            "priority": rng.randrange(30),
            "rid": f"request-{serial}",
            "cache_salt": f"salt-{serial}" if rng.random() < 0.1 else None,
            "return_logprob": True,
        }
        self._adapter = world.adapters.get(self.name)
        timelines = world.version, world.aborting, self._adapter
        self._made_at = {timeline: timeline.now for timeline in timelines if timeline}

    @staticmethod
    def _grammar(rng):
        """Mostly one of a few, and else one that has to be compiled."""
        if rng.random() < 0.8:
            return Alternation(rng.choice([2, 6, 20]))
        return Alternation(rng.randrange(1, 20), (" " + chr(rng.randrange(64, 127)), "0~"))

    def is_served(self, response):
        """It may be refused only if its adapter was unloaded meanwhile."""
        if response.status_code == 200:
            return True
        assert response.status_code == 400, response.read()
        assert f"No LoRA adapter named {self.name!r}" in response.read().decode(), response.text
        assert None in self._meanwhile(self._adapter), self.body
        self._world.count(unloaded_in_time=1)
        return False

    def check(self, result):
        world, meta, output = self._world, result["meta_info"], result["output_ids"]
        self._check_ending(output, meta["finish_reason"])
        if not output:
            return
        version = int(meta["weight_version"])
        assert version in self._meanwhile(world.version), (self.body, result)
        adapters = self._meanwhile(self._adapter) - {None} if self.name else [None]
        references = (world.references[version % NUM_CHECKPOINTS][name] for name in adapters)
        assert any(
            answers(reference, self.prompt, result, grammar=self.grammar, greedy=self.greedy)
            for reference in references
        ), (self.body, adapters, result)
        found = meta.get("cached_tokens_details", {})
        world.count(
            answers=1,
            tokens=len(output),
            with_adapter=bool(self.name),
            with_grammar=bool(self.grammar),
            device_hits=bool(found.get("device")),
            host_hits=bool(found.get("host")),
            retractions=meta["num_retractions"],
            drafts_accepted=count_drafts([result])[0],
        )

    def _check_ending(self, output, ending):
        assert len(output) <= self.limit
        match ending:
            case {"type": "length"}:
                assert len(output) == self.limit
            case {"type": "stop", "matched": matched}:
                assert output[-1] == (EOS_ID if matched == EOS_ID else ord(matched))
            case {"type": "abort"}:
                assert self.is_aborted or True in self._meanwhile(self._world.aborting), ending
                self._world.count(aborted=1)
            case _:
                assert ending is None

    def _meanwhile(self, timeline):
        return timeline.since(self._made_at[timeline])


class User:
    def __init__(self, world, server, seed):
        self._world, self._server, self._rng = world, server, random.Random(seed)

    def run(self):
        actions = [self._ask, self._stream, self._hang_up, self._blunder]
        while not self._world.done.is_set():
            self._rng.choices(actions, [5, 4, 1, 1])[0]()

    def _ask(self):
        order = Order(self._world, self._rng)
        if order.is_served(response := self._server.post("/generate", **order.body)):
            for result in results if isinstance(results := response.json(), list) else [results]:
                assert result["meta_info"]["finish_reason"]
                order.check(result)

    def _stream(self):
        order, latest = Order(self._world, self._rng), {}
        after_one_chunk = self._rng.choice(["read", "read", "abort", "leave"])
        with self._server.http.stream("POST", "/generate", json=order.body | {"stream": True}) as r:
            if not order.is_served(r):
                return
            for line in filter(None, r.iter_lines()):
                if line == "data: [DONE]":
                    assert all(chunk["meta_info"]["finish_reason"] for chunk in latest.values())
                    break
                chunk = json.loads(line.removeprefix("data: "))
                assert "error" not in chunk, (order.body, chunk)
                latest[chunk.get("index")] = chunk
                if after_one_chunk == "leave":
                    self._world.count(disconnects=1)
                    break
                if after_one_chunk == "abort" and not order.is_aborted:
                    order.is_aborted = True
                    self._server.post("/abort_request", rid=order.body["rid"]).raise_for_status()
        assert latest
        for chunk in latest.values():
            order.check(chunk)

    def _hang_up(self):
        """At any stage: while its grammar compiles, its adapter loads or its prompt is read."""
        with self._server.send("/generate", **Order(self._world, self._rng).body):
            self._world.done.wait(self._rng.random() * 0.05)
        self._world.count(disconnects=1)

    def _blunder(self):
        fields, word = self._rng.choice(BAD)
        body, then = json.dumps({"input_ids": [5, 6]} | fields), self._world.aborting.now
        if self._rng.random() < 0.1:
            body, word = '{"input_ids": [5, 6]', "JSON"
        response = self._server.http.post("/generate", content=body)
        if response.status_code == 200:  # It was aborted before its fault was found.
            assert True in self._world.aborting.since(then), response.text
            return
        assert (response.status_code, word in response.text) == (400, True), response.text
        self._world.count(bad_requests=1)
