"""The provider: transformers' modules around the engine's attention."""

import logging
from functools import partial

from torch import Tensor

from graftwork.api import Batch, ConfigurationError, Model, ModelContext
from graftwork_models_transformers.building import build_skeleton
from graftwork_models_transformers.errors import UnsupportedError
from graftwork_models_transformers.experts import run_on_kernels, usual_experts
from graftwork_models_transformers.network import AttentionCall, Network
from graftwork_models_transformers.selftest import examine
from graftwork_models_transformers.weights import Weights

logger = logging.getLogger("graftwork")


class Fallback(Model):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context)
        config = context.config
        try:
            model = build_skeleton(config, context.device)
            self._weights = Weights(model)
            self._network = Network(model)
            found = examine(
                self._network, config.vocab_size, context.context_length, context.device
            )
            self._weights.allocate(context)
        except (ConfigurationError, MemoryError):
            raise
        except Exception as error:
            # The model's code is not ours, and may fail in any way on what it is given here.
            known = isinstance(error, UnsupportedError)
            reason = error if known else f"trying it raised {type(error).__name__}: {error}"
            raise ConfigurationError(
                f"The transformers fallback can't run {config.architecture}: "
                f"{str(reason).rstrip('.')}. Otherwise it needs a model plugin of its own."
            ) from error
        for module in usual_experts(model):
            run_on_kernels(module, context.kernels)
        context.attention_layers.extend(found.specs)
        self.recordable = not found.host_ops
        logger.info("%s runs on transformers' modules (the fallback).", config.architecture)
        if found.host_ops:
            logger.info("Its steps can't be recorded, as they call %s.", ", ".join(found.host_ops))

    def weight_name(self, stored_name: str) -> str | None:
        return self._weights.key(stored_name)

    def forward(self, batch: Batch) -> Tensor:
        return self._network.hidden(batch.token_ids, batch.positions, partial(self._attend, batch))

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        out.copy_(self._network.logits(hidden))

    def _attend(self, batch: Batch, layer: int, call: AttentionCall) -> Tensor:
        dtype = self.context.dtype  # Some models raise these to float32 for RoPE.
        keys, values = call.keys.to(dtype), call.values.to(dtype)
        self.context.kernels.write_kv(keys, values, batch.kv[layer], batch.slots[layer])
        sinks = call.extras.get("s_aux")
        return batch.attend(
            layer, call.queries.to(dtype), sinks if sinks is None else sinks.to(dtype)
        )
