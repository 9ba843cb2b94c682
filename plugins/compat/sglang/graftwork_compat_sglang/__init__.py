"""Lets `import sglang` find the package in this folder, unless a real SGLang can be found.

A top-level `sglang` folder would share its files with the real one, and pip would overwrite and
delete them. So a `.pth` file calls `install` as each interpreter starts: keep this module light.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


class FallbackFinder:
    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "sglang":
            return None
        for finder in sys.meta_path:
            if finder is not cls and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, None)
                # One without a loader is any folder of that name, such as a clone of SGLang.
                if spec and spec.loader:
                    return spec
        return PathFinder.find_spec(name, [os.path.dirname(__file__)])


def install() -> None:
    if FallbackFinder not in sys.meta_path:
        sys.meta_path.insert(0, FallbackFinder)
