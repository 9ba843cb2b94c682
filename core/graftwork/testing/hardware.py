"""The suite for a `Platform`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

from graftwork.api import Capability, ConfigurationError, Platform, PlatformContext, Recorder
from graftwork.testing.tensors import TensorContract, Tensors


class PlatformContract(TensorContract):
    """`provider` names the platform, so `device` is not used."""

    kind = "platform"

    @pytest.fixture
    def platform(self) -> Iterator[Platform]:
        platform = self.build(PlatformContext())
        with platform.activate():
            yield platform

    @pytest.fixture
    def recorder(self, platform: Platform) -> Recorder:
        if platform.recorder is None:
            pytest.skip(f"{self.provider} has no recorder.")
        return platform.recorder

    @pytest.mark.parametrize("kind", [np.bool_, np.int32, np.int64, np.float32])
    @pytest.mark.parametrize("shape", [(0,), (1,), (3, 5), (300_001,)], ids=str)
    def test_round_trip(self, platform: Platform, kind: Any, shape: tuple[int, ...]) -> None:
        array = np.random.default_rng(0).integers(-3, 4, shape).astype(kind)
        tensor = platform.upload(array)
        assert tensor.device.type == platform.device.type
        np.testing.assert_array_equal(platform.download(tensor).wait(), array, strict=True)

    def test_host_memory_serves_like_the_devices(self, platform: Platform) -> None:
        self.skip_unless_declared(Capability.HOST_MEMORY)
        array = np.arange(1001, dtype=np.float32)
        tensor = platform.allocate_on_host(array.nbytes).view(torch.float32)
        assert tensor.device.type == platform.device.type
        platform.upload(array, into=tensor)
        np.testing.assert_array_equal(platform.download(tensor * 2).wait(), array * 2)

    def test_more_host_memory_than_there_is_is_refused(self, platform: Platform) -> None:
        with pytest.raises(ConfigurationError):
            platform.allocate_pinned(2**60)

    def test_side_work_runs_in_order_and_can_be_joined(self, platform: Platform) -> None:
        memory = platform.allocate_pinned(1 << 20)
        memory[:] = 7
        host, tensor = torch.from_numpy(memory), platform.upload(np.zeros_like(memory))
        platform.synchronize()

        def load() -> None:
            tensor.copy_(host, non_blocking=True)

        def save() -> None:
            host.copy_(tensor + 1, non_blocking=True)

        platform.launch_beside(load).join()
        assert (platform.download(tensor * 2).wait() == 14).all()
        saving = platform.launch_beside(save)
        while not saving.is_done():
            pass
        assert (memory == 8).all()
        platform.launch_beside(load)
        platform.launch_beside(save)
        platform.synchronize()
        assert (memory == 9).all()

    def test_strided_data_is_copied(self, platform: Platform) -> None:
        array = np.arange(24, dtype=np.int32).reshape(4, 6)
        result = platform.download(platform.upload(array[:, ::2])[:, 1]).wait()
        assert result.tolist() == array[:, 2].tolist()

    def test_upload_takes_a_snapshot(self, platform: Platform) -> None:
        """There are enough of them to wrap round a ring of staging buffers."""
        array = np.zeros(5000, dtype=np.int32)
        uploaded = []
        for value in range(300):
            array[:] = value
            uploaded.append(platform.upload(array))
        array[:] = -1
        assert (np.arange(300) == platform.download(torch.stack(uploaded)).wait().T).all()

    def test_upload_into_a_buffer_keeps_its_place_in_line(self, platform: Platform) -> None:
        buffer = platform.upload(np.zeros(4, dtype=np.int32))
        array = np.zeros(2, dtype=np.int32)
        seen = []
        for value in (1, 2, 3):
            array[:] = value
            assert platform.upload(array, into=buffer[1:3]).data_ptr() == buffer[1:3].data_ptr()
            seen.append(buffer.clone())
        array[:] = -1
        result = platform.download(torch.stack(seen)).wait()
        assert result.tolist() == [[0, 1, 1, 0], [0, 2, 2, 0], [0, 3, 3, 0]]

    def test_download_sees_earlier_work_and_no_later_work(self, platform: Platform) -> None:
        counter = platform.upload(np.zeros(1000, dtype=np.int32))
        downloads = [platform.download(counter.add_(1)) for _ in range(50)]
        results = [download.wait() for download in reversed(downloads)]
        assert (np.arange(50, 0, -1) == np.stack(results).T).all()

    def test_caller_owns_a_download(self, platform: Platform) -> None:
        tensor = platform.upload(np.ones(8, dtype=np.int32))
        mine = platform.download(tensor).wait()
        mine[:] = 7
        for _ in range(50):
            assert (platform.download(tensor).wait() == 1).all()
        platform.synchronize()
        assert (mine == 7).all()

    @pytest.mark.parametrize("stored", [None, torch.float32, torch.float16, torch.bfloat16])
    def test_chosen_dtype_can_be_computed_in(
        self, platform: Platform, stored: torch.dtype | None
    ) -> None:
        tensors = Tensors(platform, platform.choose_dtype(stored))
        x = tensors.normal(4, 16)
        on_device = tensors.send(x)
        tensors.assert_close(tensors.fetch(on_device @ on_device.T), x @ x.T)

    def test_defaults_are_positive(self, platform: Platform) -> None:
        assert min(vars(platform.defaults).values()) >= 1

    def test_kv_budget_follows_the_memory_fraction(self) -> None:
        default, smaller, larger = (self._budget(fraction) for fraction in (None, 0.3, 0.6))
        assert isinstance(default, int)
        assert default > 0
        assert 0 < smaller <= larger

    def test_leaves_the_process_as_it_was(self) -> None:
        before = _process_state()
        self._budget(None)
        assert _process_state() == before

    def _budget(self, fraction: float | None) -> int:
        platform: Platform = self.build(PlatformContext(memory_fraction=fraction))

        def rehearse() -> None:
            torch.ones(1024, device=platform.device).sum()

        with platform.activate():
            return platform.kv_budget(rehearse)

    def test_recorded_sizes_ascend(self, recorder: Recorder) -> None:
        for sizes in (recorder.decode_sizes, recorder.mixed_sizes):
            assert list(sizes) == sorted({size for size in sizes if size > 0})

    def test_replays_read_new_inputs(self, platform: Platform, recorder: Recorder) -> None:
        buffer = platform.upload(np.zeros(4, dtype=np.float32))
        replays = []
        steps: list[Callable[[], Tensor]] = [lambda: buffer * 2 + 1, lambda: buffer * 3 - 1]
        for step in steps:
            step()
            replays.append(recorder.record(step))
        downloads = []
        for value in (1, 2):
            platform.upload(np.full(4, value, dtype=np.float32), into=buffer)
            downloads += [platform.download(replay()) for replay in replays]
        assert [download.wait().tolist() for download in downloads] == [
            [value] * 4 for value in (3, 2, 5, 5)
        ]

    def test_recording_does_no_work(self, platform: Platform, recorder: Recorder) -> None:
        count = platform.upload(np.zeros(4, dtype=np.float32))
        count.add_(1)
        replay = recorder.record(lambda: count.add_(1))
        assert platform.download(replay()).wait().tolist() == [2] * 4

    def test_interruptions_run_anew_in_each_replay(
        self, platform: Platform, recorder: Recorder
    ) -> None:
        buffer = platform.upload(np.ones(4, dtype=np.float32))
        addend, recording = 0, False

        def add_unrecorded(x: Tensor) -> Tensor:
            def work() -> None:
                x.add_(addend)

            if recording:
                recorder.interrupt(work)
            else:
                work()
            return x

        def step() -> Tensor:
            return add_unrecorded(add_unrecorded(buffer * 2) * 3) * 5

        step()
        recording = True
        replay = recorder.record(step)
        recording = False
        for value, addend in ((1, 10), (2, 20)):
            platform.upload(np.full(4, value, dtype=np.float32), into=buffer)
            expected = ((value * 2 + addend) * 3 + addend) * 5
            assert platform.download(replay()).wait().tolist() == [expected] * 4


def _process_state() -> tuple[object, ...]:
    return (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_rng_state().tolist(),
    )
