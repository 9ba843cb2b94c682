"""Copies a checkpoint into a model, and accounts for every tensor."""

from collections.abc import Collection, Iterator

from torch import Tensor
from tqdm import tqdm

from graftwork.api import ConfigurationError, Loader, Model, WeightRequest

_NAMES_SHOWN = 5


def load_weights(model: Model, loader: Loader, show_progress: bool) -> None:
    weights = model.context.weights
    tensors = read_checkpoint(model, loader)
    for name, tensor in tqdm(tensors, "Loading weights", len(weights), disable=not show_progress):
        weights[name].copy_(tensor)


def read_checkpoint(model: Model, loader: Loader) -> Iterator[tuple[str, Tensor]]:
    """Its tensors under the model's names. Raises, perhaps after the last, unless they all fit."""
    context, path = model.context, loader.context.source.path
    shapes = {name: tuple(tensor.shape) for name, tensor in context.weights.items()}
    request = WeightRequest(shapes=shapes, dtype=context.dtype, device=context.device)
    missing, left_over = dict.fromkeys(shapes), []
    for stored_name, tensor in loader.weights(request):
        name = model.weight_name(stored_name)
        if name is None:
            continue
        conversion = context.conversion(name)
        if not conversion or any(part not in missing for part in conversion.names):
            left_over.append(stored_name)
            continue
        if tuple(tensor.shape) != (shape := tuple(conversion.shape)):
            raise ConfigurationError(
                f"{stored_name} in {path} has the shape {tuple(tensor.shape)}, but the config "
                f"implies {shape}. Check that both come from the same model."
            )
        for part, value in conversion.apply(tensor):
            yield part, value
            del missing[part]
    if missing or left_over:
        raise ConfigurationError(
            f"The weights in {path} don't fit its config.{listing('Missing', missing)}"
            f"{listing('Left over', left_over)} Check that the download is whole, and that both "
            "come from the same model."
        )


def listing(label: str, names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f" {label}: {', '.join(list(names)[:_NAMES_SHOWN])}{more}." if names else ""
