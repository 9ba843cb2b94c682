"""Copies a checkpoint into a model, and accounts for every tensor."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from torch import Tensor
from tqdm import tqdm

from graftwork.api import (
    ConfigurationError,
    Conversion,
    Loader,
    Model,
    ModelContext,
    Prepared,
    WeightRequest,
)

_NAMES_SHOWN = 5


def load_weights(model: Model, loader: Loader, show_progress: bool) -> None:
    weights = model.context.weights
    tensors = read_checkpoint(model, loader)
    for name, tensor in tqdm(tensors, "Loading weights", len(weights), disable=not show_progress):
        weights[name].copy_(tensor)


def read_checkpoint(model: Model, loader: Loader) -> Iterator[tuple[str, Tensor]]:
    """Its tensors under the model's names. Raises, perhaps after the last, unless they all fit."""
    context, path = model.context, loader.context.source.path
    as_held: Collection[str] = ()
    rank = 0
    if prepared := loader.config().prepared:
        rank = _rank_within(prepared, context, path)
        context, as_held = replace(context, conversions={}), context.weights
    needed = _needed(context, as_held)
    shapes = {name: tuple(conversion.shape) for name, conversion in needed.items()}
    request = WeightRequest(shapes=shapes, dtype=context.dtype, device=context.device, rank=rank)
    unwritten, left_over = set(context.weights), []
    waiting: dict[str, Tensor] = {}
    for stored_name, tensor in loader.weights(request):
        name = stored_name if stored_name in as_held else name_in_model(model, stored_name)
        if name is None:
            continue
        conversion = context.conversion(name)
        if not conversion and _is_idle_bias(context, name, tensor):
            continue
        if not conversion or name in waiting or not unwritten.issuperset(conversion.names):
            left_over.append(stored_name)
            continue
        if not conversion.fits(tensor.shape):
            raise ConfigurationError(
                f"{stored_name} in {path} has the shape {tuple(tensor.shape)}, but the config "
                f"implies {tuple(conversion.shape)}. Check that both come from the same model."
            )
        waiting[name], sources = tensor, conversion.together or [name]
        if all(source in waiting for source in sources):
            yield from conversion.apply(*map(waiting.pop, sources))
            unwritten.difference_update(conversion.names)
    if unwritten or left_over:
        missing = [n for n, c in needed.items() if c.names[0] in unwritten and n not in waiting]
        raise ConfigurationError(
            f"The weights in {path} don't fit its config.{listing('Missing', missing)}"
            f"{listing('Left over', left_over)} Check that the download is whole, and that both "
            "come from the same model."
        )


def _rank_within(saved: Prepared, context: ModelContext, path: str) -> int:
    place, width = (context.ranks.rank, context.ranks.size) if context.ranks else (0, 1)
    if (saved.tp_size, saved.pp_size) != (width, context.stage.count) or context.expert_group:
        raise ConfigurationError(
            f"{path} was saved for tp_size={saved.tp_size} and pp_size={saved.pp_size}, without "
            "ep_size or DP attention. Use those, or the checkpoint that it was made from."
        )
    if context.lends_vocabulary and saved.tp_size * saved.pp_size > 1:
        raise ConfigurationError(
            f"A draft head needs the whole embedding, which {path} splits over ranks. Use the "
            "checkpoint that it was made from."
        )
    return context.stage.index * width + place


def name_in_model(model: Model, stored_name: str) -> str | None:
    """None for a tensor that goes unused here."""
    name, quantization = model.weight_name(stored_name), model.context.quantization
    if name is None or model.context.is_elsewhere(name):
        return None
    return None if quantization and quantization.skips(name) else name


def _is_idle_bias(context: ModelContext, name: str, tensor: Tensor) -> bool:
    """Some packers give every layer a bias, of zeros if it had none."""
    return bool(context.config.quantization) and name.endswith(".bias") and not tensor.any()


def _needed(context: ModelContext, as_held: Collection[str]) -> dict[str, Conversion]:
    """Stored tensors that together fill every weight, by its own name if there is a choice."""
    needed: dict[str, Conversion] = {}
    filled: set[str] = set()
    plain = (name for name in context.weights if name not in context.packed)
    for name in dict.fromkeys([*as_held, *plain, *context.conversions]):
        conversion = context.conversion(name)
        assert conversion
        if filled.isdisjoint(conversion.names) or not needed.keys().isdisjoint(conversion.together):
            needed[name] = conversion
            filled.update(conversion.names)
    return needed


def listing(label: str, names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f" {label}: {', '.join(list(names)[:_NAMES_SHOWN])}{more}." if names else ""
