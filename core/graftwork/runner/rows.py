"""The device tables in which each running request has a fixed row."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from graftwork.api import PageTable, Platform, SamplingTables
from graftwork.scheduler.plan import Admission, StepPlan


class RowTables:
    """Pages and sampling parameters, with host copies. Row `spare_row` stands for padding."""

    def __init__(self, platform: Platform, num_rows: int, max_pages: int, vocab_size: int) -> None:
        self._platform = platform
        self._vocab_size = vocab_size
        self.spare_row = num_rows
        size = num_rows + 1
        self.pages = PageTable(
            torch.zeros(size, max_pages, dtype=torch.int32, device=platform.device),
            np.zeros((size, max_pages), np.int32),
        )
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
            self._write_pages(plan)
        if plan.admissions:
            for admission in plan.admissions:
                self._set_sampling(admission)
            for name, column in self._host.items():
                self._platform.upload(column, getattr(self.sampling, name))

    def _write_pages(self, plan: StepPlan) -> None:
        width = self.pages.host.shape[1]
        grown = np.array(plan.new_pages, np.int64).reshape(-1, 3)
        cells = np.concatenate(
            [grown[:, 0] * width + grown[:, 1]]
            + [np.arange(len(a.pages)) + a.row * width for a in plan.admissions]
        )
        pages = np.concatenate(
            [grown[:, 2], *(a.pages for a in plan.admissions)], dtype=np.int32, casting="unsafe"
        )
        self.pages.host.reshape(-1)[cells] = pages
        upload = self._platform.upload
        self.pages.device.view(-1).index_copy_(0, upload(cells), upload(pages))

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
