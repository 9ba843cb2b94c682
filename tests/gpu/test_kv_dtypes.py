"""An FP8 pool under graphs. `test_contracts.py` has the exact checks of its kernels."""

import pytest
import torch

from tests.gpu.test_engine import PLAIN, forest, open_engine
from tests.support.parity import check_greedy
from tests.support.reference import NarrowKVReference

TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# Errors of bfloat16 send many an element to its other neighbour in FP8.
TOLERANCE = 0.4


@pytest.mark.parametrize(
    ("kv_dtype", "options"), [("fp8_e4m3", {}), ("fp8_e5m2", {}), ("fp8_e4m3", PLAIN)]
)
def test_matches_transformers_when_rounded_alike(sized, kv_dtype, options):
    path = sized("granite")
    reference = NarrowKVReference(path, TYPES[kv_dtype], device="cuda")
    with open_engine(path, kv_cache_dtype=kv_dtype, **options) as engine:
        check_greedy(engine, reference, forest()[:12], 8, tolerance=TOLERANCE)
