"""The device tables in which each running request has a fixed row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from graftwork.api import PageTable, Platform, SamplingTables
from graftwork.runner.sizing import MAIN, SLIDING, Sizes
from graftwork.scheduler.plan import Admission, StepPlan


class RowTables:
    """Pages and sampling parameters, with host copies. Row `spare_row` stands for padding."""

    def __init__(self, platform: Platform, sizes: Sizes, vocab_size: int) -> None:
        self._platform = platform
        self._vocab_size = vocab_size
        self.spare_row = sizes.max_requests
        size = sizes.max_requests + 1
        shape = (size, sizes.pages_per_request)
        self.pages = [
            PageTable(
                torch.zeros(shape, dtype=torch.int32, device=platform.device),
                np.zeros(shape, np.int32),
            )
            for _ in range(sizes.num_groups)
        ]
        """One table for each group of layers."""
        self._host: dict[str, NDArray[Any]] = {
            "temperature": np.zeros(size, np.float32),
            "top_k": np.full(size, vocab_size, np.int32),
            "top_p": np.ones(size, np.float32),
            "min_p": np.zeros(size, np.float32),
            "seed": np.zeros(size, np.int64),
        }
        self.sampling = SamplingTables(
            **{name: platform.upload(column) for name, column in self._host.items()}
        )
        self.temperature = self._host["temperature"]
        self.filtered = np.zeros(size, bool)

    def update(self, plan: StepPlan) -> None:
        if plan.admissions or plan.new_pages:
            self._write_pages(self.pages[MAIN], plan.new_pages, plan.admissions)
        if plan.sliding_pages:
            self._write_pages(self.pages[SLIDING], plan.sliding_pages, ())
        if plan.admissions:
            for admission in plan.admissions:
                self._set_sampling(admission)
            for name, column in self._host.items():
                self._platform.upload(column, getattr(self.sampling, name))

    def _write_pages(
        self, table: PageTable, edits: list[tuple[int, int, int]], admissions: Sequence[Admission]
    ) -> None:
        width = table.host.shape[1]
        grown = np.array(edits, np.int64).reshape(-1, 3)
        cells = np.concatenate(
            [grown[:, 0] * width + grown[:, 1]]
            + [np.arange(len(a.pages)) + a.row * width for a in admissions]
        )
        pages = np.concatenate(
            [grown[:, 2], *(a.pages for a in admissions)], dtype=np.int32, casting="unsafe"
        )
        table.host.reshape(-1)[cells] = pages
        upload = self._platform.upload
        table.device.view(-1).index_copy_(0, upload(cells), upload(pages))

    def _set_sampling(self, admission: Admission) -> None:
        spec, row, host = admission.sampling, admission.row, self._host
        top_k = spec.top_k if 0 < spec.top_k < self._vocab_size else self._vocab_size
        limits = np.finfo(np.float32)
        host["temperature"][row] = min(spec.temperature, 1e30)
        host["top_k"][row] = top_k
        host["top_p"][row] = max(spec.top_p, float(limits.tiny))
        host["min_p"][row] = spec.min_p
        host["seed"][row] = spec.seed
        restricts = top_k < self._vocab_size or spec.top_p < 1 or spec.min_p > 0
        self.filtered[row] = restricts and spec.temperature > 0
