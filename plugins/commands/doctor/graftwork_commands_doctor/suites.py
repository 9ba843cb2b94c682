"""What pytest collects for `--check`: a subclass of each suite that the plan names."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from graftwork import testing
from graftwork_commands_doctor.checks import PLAN_VARIABLE


def _write_peft(self: object, folder: Path, matrices: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    tensors = {}
    for layer, pair in matrices.items():
        for letter, matrix in zip("AB", pair, strict=True):
            suffix = f"lora_embedding_{letter}" if layer == "embed" else f"lora_{letter}.weight"
            tensors[f"{layer}.{suffix}"] = matrix
    rank = len(pair[0])
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))


_plan = json.loads(os.environ.get(PLAN_VARIABLE, "{}"))
for _name in _plan.get("suites", ()):
    _attributes = {**_plan["attributes"], "write": _write_peft, "__module__": __name__}
    globals()[f"Test{_name}"] = type(f"Test{_name}", (getattr(testing, _name),), _attributes)
