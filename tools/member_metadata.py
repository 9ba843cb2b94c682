"""The build hook that gives every distribution here its version and its pins on the others."""

from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

VERSION = (Path(__file__).parent.parent / "VERSION").read_text().strip()


class MemberMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["version"] = VERSION
        metadata["requires-python"] = ">=3.11"
        # No index can serve a local version, so pip never takes a stranger's same-named package.
        metadata["dependencies"] = [
            f"{name}=={VERSION}" if name.startswith("graftwork-") else name
            for name in self.config["requires"]
        ]
