import gc
import weakref
from contextlib import contextmanager

from graftwork.runner.attention import AttentionRouter
from graftwork_hardware_cpu.platform import CpuPlatform
from tests.support.engines import small_engine


def test_nothing_holds_the_pool_when_the_platform_gives_its_memory_back(tiny_llama, monkeypatch):
    routers, alive, allocate = weakref.WeakSet(), [], AttentionRouter.allocate

    @contextmanager
    def activate(platform):
        yield
        gc.collect()
        alive.append(len(routers))

    def allocate_and_note(router, *arguments):
        routers.add(router)
        allocate(router, *arguments)

    monkeypatch.setattr(CpuPlatform, "activate", activate)
    monkeypatch.setattr(AttentionRouter, "allocate", allocate_and_note)
    with small_engine(tiny_llama) as engine:
        engine.generate("Hi", {"max_new_tokens": 2})
        assert len(routers) == 1
    assert alive == [0]
