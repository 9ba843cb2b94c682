"""Control calls, valid and not. Two operators work at once, without waiting for a lull."""

import random
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tests.soak.world import ADAPTERS, NUM_CHECKPOINTS


class _Operator:
    def __init__(self, world, server):
        self._world, self._server, self._rng = world, server, random.Random(0)

    def run(self):
        while True:
            for action in self._rng.sample(self.actions, len(self.actions)):
                if self._world.done.wait(self._rng.random()):
                    return
                action(self)

    def _call(self, route, status=200, **body):
        response = self._server.post(route, **body)
        assert response.status_code == status, (route, response.text)


class AdapterKeeper(_Operator):
    def _replace(self):
        """Other weights take the name, and must not meet the old ones' KV."""
        name, adapter = self._rng.choices(list(ADAPTERS), k=2)
        timeline, path = self._world.adapters[name], self._world.adapter_path(adapter)
        with timeline.changing_to(None):
            self._call("/unload_lora_adapter", lora_name=name)
        with timeline.changing_to(adapter):
            self._call("/load_lora_adapter", lora_name=name, lora_path=path)
        self._world.count(adapter_changes=1)

    def _use_a_new_name_once(self):
        name, path = f"guest-{next(self._world.serials)}", self._world.adapter_path("all")
        self._call("/load_lora_adapter", lora_name=name, lora_path=path, pinned=True)
        self._call("/generate", text="Hi", lora_path=name, sampling_params={"max_new_tokens": 2})
        self._call("/unload_lora_adapter", lora_name=name)

    def _blunder(self):
        self._call("/load_lora_adapter", 400, lora_name="no", lora_path=self._world.checkpoints[0])
        self._call("/unload_lora_adapter", 400, lora_name="no")

    actions = (_replace, _replace, _use_a_new_name_once, _blunder)


class Trainer(_Operator):
    def _update_from_disk(self):
        with self._updating() as (path, settings):
            self._call("/update_weights_from_disk", model_path=path, **settings)

    def _update_from_tensors(self):
        with self._updating() as (path, settings):
            self._server.http.post(
                "/update_weights_from_tensor",
                params=settings,
                headers={"Content-Type": "application/octet-stream"},
                content=Path(path, "model.safetensors").read_bytes(),
            ).raise_for_status()

    def _blunder(self):
        self._call("/update_weights_from_disk", 400, model_path=self._world.adapter_path("all"))

    def _pause(self):
        self._call("/pause_generation", mode=self._rng.choice(["retract", "in_place"]))
        if tags := self._rng.choice([[], ["weights"], ["kv_cache"]]):
            self._call("/release_memory_occupation", tags=tags)
            self._call("/resume_memory_occupation")
        self._call("/continue_generation")
        self._world.count(pauses=1)

    def _abort_all(self):
        with self._aborting():
            self._call("/abort_request", abort_all=True)

    def _watch(self):
        self._server.http.get("/metrics").raise_for_status()
        now = self._server.state()
        assert sum(now[f"num_{k}_pages"] for k in ("free", "cached", "used")) == now["num_pages"]

    @contextmanager
    def _updating(self):
        world, aborts = self._world, self._rng.random() < 0.25
        version = world.version.now + 1
        settings = {"weight_version": str(version), "abort_all_requests": aborts}
        with world.version.changing_to(version), self._aborting() if aborts else nullcontext():
            yield world.checkpoints[version % NUM_CHECKPOINTS], settings
        world.count(weight_updates=1)

    @contextmanager
    def _aborting(self):
        with self._world.aborting.changing_to(True):
            yield
        with self._world.aborting.changing_to(False):
            pass

    actions = (_update_from_disk, _update_from_tensors, _blunder, _pause, _abort_all, _watch)
