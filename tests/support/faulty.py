"""A plugin with one provider: a real one, with a method that misbehaves on demand."""

import os
from dataclasses import replace
from pathlib import Path

from graftwork.api import TrainerGroup, hookimpl
from graftwork.registry import Registry
from graftwork.registry.kinds import KINDS


def raises(*arguments, **keywords):
    raise ZeroDivisionError("oops")


def gives(value):
    return lambda *arguments, **keywords: value


class Canned(TrainerGroup):
    """Its `receive` is whatever it is given, and each `close` is noted in `closed`."""

    def __init__(self, receive, closed, context):
        super().__init__(context)
        self._receive, self._closed = receive, closed

    def receive(self, bucket):
        return self._receive()

    def close(self):
        self._closed.append(self.context.name)


class Faulty:
    """While `fault` is set, it runs in the place of `method`. With no method, building fails."""

    def __init__(self, kind, real, method=None, fault=None):
        self.kind, self.method, self.fault = kind, method, fault
        self._real = Registry().find(kind, real).provider
        record = replace(
            self._real, name="faulty", target=self._build, aliases=(), selected_by=None
        )
        setattr(self, KINDS[kind].hook, hookimpl(lambda: [record]))

    @property
    def keywords(self):
        option = KINDS[self.kind].option
        return {"plugins": [self], **({option: "faulty"} if option else {})}

    @property
    def name(self):
        return rf"the {KINDS[self.kind].label} 'faulty' \(\S+\)"

    def _build(self, context):
        if not self.method:
            return self.fault()
        provider, plugin = context.build(self._real.name), self
        real = getattr(type(provider), self.method)

        def method(self, *arguments, **keywords):
            return (plugin.fault or real)(self, *arguments, **keywords)

        members = {self.method: method, "__module__": __name__}
        provider.__class__ = type("Subclass", (type(provider),), members)
        return provider


# For child processes: FAULTY is a kind, a real provider, a method, and a file that sets it off.
if setting := os.environ.get("FAULTY"):
    _kind, _name, _method, _switch = setting.split(" ", 3)

    class _Switched(Faulty):
        fault = property(lambda _: raises if Path(_switch).exists() else None, lambda *_: None)

    _hook = KINDS[_kind].hook
    globals()[_hook] = getattr(_Switched(_kind, _name, _method), _hook)
