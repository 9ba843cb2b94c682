"""Of a plain safetensors file, which is mapped, a rank reads only what it keeps."""

import pytest
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from graftwork.cli.model import load_model
from graftwork_loaders_standard.loaders import SafetensorsLoader


def storages(values):
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return [(tensor.untyped_storage().data_ptr(), tensor) for tensor in tensors]


class Reads(TorchDispatchMode):
    """Counts the stored elements that reach any op but a view."""

    def __init__(self):
        super().__init__()
        self.stored, self.count = {}, 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **keywords or {})
        unread = self.stored.keys() - dict(storages(result))
        self.count += sum(t.numel() for address, t in storages(arguments) if address in unread)
        return result


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", {"tp_size": 2}),
        ("llama", {"pp_size": 2}),
        ("phi3", {"tp_size": 2}),
        ("mixtral", {"tp_size": 2}),
        ("gpt2", {"tp_size": 2}),
        ("gpt_oss", {"tp_size": 2}),
        ("deepseek_v3", {"tp_size": 2}),
        ("qwen3_next", {"tp_size": 2}),
    ],
    ids=str,
)
def test_a_rank_reads_no_more_than_it_holds(variant, monkeypatch, name, layout):
    reads, read = Reads(), SafetensorsLoader.read

    def read_noting(loader, path):
        for stored in read(loader, path):
            reads.stored.update(storages(stored))
            yield stored

    monkeypatch.setattr(SafetensorsLoader, "read", read_noting)
    options = {"model_path": variant(name), "device": "cpu", "skip_tokenizer_init": True, **layout}
    with reads, load_model(options, 1) as loaded:
        held = sum(weight.numel() for weight in loaded.context.weights.values())
    assert reads.count == pytest.approx(held, rel=0.02)
