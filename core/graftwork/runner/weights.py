"""Copies a checkpoint into a model, and accounts for every tensor."""

from collections.abc import Collection

from tqdm import tqdm

from graftwork.api import ConfigurationError, Loader, Model, WeightRequest

_NAMES_SHOWN = 5


def load_weights(model: Model, loader: Loader, show_progress: bool) -> None:
    context, path = model.context, loader.context.source.path
    shapes = {name: tuple(tensor.shape) for name, tensor in context.weights.items()}
    request = WeightRequest(shapes=shapes, dtype=context.dtype, device=context.device)
    missing, left_over = dict.fromkeys(shapes), []
    with tqdm(desc="Loading weights", total=len(shapes), disable=not show_progress) as bar:
        for stored_name, tensor in loader.weights(request):
            name = model.weight_name(stored_name)
            if name is None:
                continue
            if name not in missing:
                left_over.append(stored_name)
                continue
            if tuple(tensor.shape) != shapes[name]:
                raise ConfigurationError(
                    f"{stored_name} in {path} has the shape {tuple(tensor.shape)}, but the config "
                    f"implies {shapes[name]}. Check that both come from the same model."
                )
            context.weights[name].copy_(tensor)
            del missing[name]
            bar.update()
    if missing or left_over:
        raise ConfigurationError(
            f"The weights in {path} don't fit its config.{_listing('Missing', missing)}"
            f"{_listing('Left over', left_over)} Check that the download is whole, and that both "
            "come from the same model."
        )


def _listing(label: str, names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f" {label}: {', '.join(list(names)[:_NAMES_SHOWN])}{more}." if names else ""
