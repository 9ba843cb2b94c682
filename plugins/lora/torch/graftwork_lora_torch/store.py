"""All of a backend but the arithmetic: names, loading, unloading and the host's cache."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from torch import Tensor

from graftwork.api import (
    AdapterSource,
    ConfigurationError,
    LoraBackend,
    LoraContext,
    QueueView,
    RequestError,
    SlotChange,
)
from graftwork_lora_torch.base_copies import compare_with_base
from graftwork_lora_torch.options import MAX_RANK, LoraOptions, parse_paths
from graftwork_lora_torch.paging import Adapter, Pager
from graftwork_lora_torch.reading import Contents, Reader
from graftwork_lora_torch.slots import Slots
from graftwork_lora_torch.targets import Targets

_USUAL_MAX_RANK = 64
_READERS = 4


class AdapterStore(LoraBackend):
    """A subclass gives the layers of `targets` their deltas, which read `slots`."""

    def __init__(self, context: LoraContext) -> None:
        super().__init__(context)
        self._options: LoraOptions = context.options
        options, dtype = self._options, context.model.context.dtype
        self.targets = Targets(context.model, options.lora_target_modules)
        limit = options.max_lora_rank or MAX_RANK
        self._reader = Reader(self.targets, dtype, context.download_dir, limit)
        # Apart, so that no request waits behind a download.
        self._loaders = ThreadPoolExecutor(_READERS, "graftwork-lora")
        self._rereaders = ThreadPoolExecutor(_READERS, "graftwork-lora")
        self._named: dict[str, Adapter] = {}
        self._loading: dict[str, bool] = {}
        """Whether each is to be pinned."""
        self._used_by: dict[str, Adapter] = {}
        try:
            largest = -context.model.context.least([-self._load_initial()])[0]
            self._reader.max_rank = rank = options.max_lora_rank or largest or _USUAL_MAX_RANK
            count = options.max_loras_per_batch
            self.slots = Slots(context.platform, self.targets, count, rank, dtype)
        except BaseException:
            self.close()
            raise
        self._pager = Pager(self.slots, options.lora_eviction_policy == "lru", self._reread)

    @property
    def loaded(self) -> Mapping[str, str]:
        return {name: adapter.path for name, adapter in self._named.items()}

    def load(self, source: AdapterSource) -> Callable[[], bool]:
        steps = self._load(source.name, source.path, source.pinned)
        next(steps)  # The name is taken, or refused, at once.

        def is_done() -> bool:
            if next(steps, True) is not True:
                return False
            self._pager.touch(self._named[source.name])
            self._trim_host()
            return True

        return is_done

    def unload(self, name: str) -> Callable[[], bool]:
        adapter = self._find(name)
        del self._named[name]

        def is_done() -> bool:
            if not adapter.num_users:
                self._pager.evict(adapter)
            return not adapter.num_users

        return is_done

    def acquire(self, request_id: str, name: str) -> str:
        adapter = self._used_by[request_id] = self._find(name)
        adapter.num_users += 1
        return adapter.digest

    def ask_for_slot(self, request_id: str) -> None:
        self._pager.ask(self._used_by[request_id], request_id)

    def advance(self, queue: QueueView) -> Sequence[SlotChange]:
        if changes := self._pager.advance(queue):
            self._trim_host()
        return changes

    def release(self, request_id: str) -> None:
        adapter = self._used_by.pop(request_id)
        adapter.num_users -= 1
        self._pager.release(adapter, request_id)

    @property
    def buffers(self) -> Sequence[Tensor]:
        return [self.slots.weights]

    def restore(self) -> None:
        self._pager.restore()

    def close(self) -> None:
        for threads in (self._loaders, self._rereaders):
            threads.shutdown(wait=False, cancel_futures=True)

    def _find(self, name: str) -> Adapter:
        if name not in self._named:
            raise RequestError(
                f"No LoRA adapter named {name[:200]!r} is loaded. Give the name that it was loaded "
                "under, or load it with load_lora_adapter."
            )
        return self._named[name]

    def _load_initial(self) -> int:
        """Returns their largest rank."""
        largest = 0
        for listed in parse_paths(self.context.initial):
            name = listed.lora_name
            try:
                for reading in self._load(name, listed.lora_path, bool(listed.pinned)):
                    wait([reading] if reading else [], timeout=1)
            except RequestError as error:
                raise ConfigurationError(f"lora_paths: {error}") from None
            contents = self._named[name].contents
            assert contents
            largest = max(largest, int(contents.table[:, 2].max()))
            self._trim_host()
        return largest

    def _load(self, name: str, path: str, pinned: bool) -> Iterator[Future[Any] | None]:
        """Yields whenever a step should run, with what it waits for if anything."""
        self._check_place(name, pinned)
        self._loading[name] = pinned
        try:
            reading = self._loaders.submit(self._reader.read, path)
            timeout, started = self._options.lora_load_timeout, time.monotonic()
            yield None
            while not reading.done():
                if time.monotonic() - started > timeout:
                    reading.cancel()
                    raise RequestError(
                        f"Reading the adapter {name!r} took longer than lora_load_timeout "
                        f"({timeout:g} s). Check its storage, or raise that."
                    )
                yield reading
            folder, contents, copies = reading.result()
            for copy in copies:
                yield from compare_with_base(self.context.platform, copy)
            self._named[name] = Adapter(name, path, folder, pinned, contents.digest, contents)
        finally:
            del self._loading[name]

    def _check_place(self, name: str, pinned: bool) -> None:
        # A request's `model` is stripped, and would then name another adapter.
        if not name.isprintable() or name != name.strip():
            raise RequestError("lora_name must be printable text, with no space at either end.")
        if name in self._named or name in self._loading:
            raise RequestError(f"An adapter is already named {name!r}. Unload it first.")
        others = {*self._named.values(), *self._used_by.values()} if pinned else ()
        limit = self._options.max_loras_per_batch - 1
        if pinned and sum(a.pinned for a in others) + sum(self._loading.values()) >= limit:
            raise RequestError(
                f"At most {limit} adapters can be pinned, as one slot must stay for the others. "
                "Raise max_loras_per_batch, or load this one unpinned."
            )

    def _reread(self, adapter: Adapter) -> Future[Contents]:
        def read() -> Contents:
            _, contents, _ = self._reader.read(str(adapter.folder))
            if contents.digest != adapter.digest:
                raise RequestError(
                    f"The files of the adapter {adapter.name!r} have changed since it was loaded. "
                    "Unload it and load it again."
                )
            return contents

        return self._rereaders.submit(read)

    def _trim_host(self) -> None:
        if not (limit := self._options.max_loaded_loras):
            return
        kept = [adapter for adapter in self._named.values() if adapter.contents]
        spare = [adapter for adapter in kept if adapter.slot is None and not adapter.pinned]
        spare.sort(key=lambda adapter: (bool(adapter.num_users), adapter.last_used))
        for adapter in spare[: max(len(kept) - limit, 0)]:
            adapter.contents = None
