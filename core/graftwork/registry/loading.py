"""Opens a checkpoint's loader and tokenizer. It loads no torch, so the front end can use it."""

import msgspec

from graftwork.api import ConfigurationError, Loader, LoaderContext, Tokenizer, TokenizerContext
from graftwork.registry import Setup
from graftwork.registry.settings import FrontendOptions, ModelOptions, ProcessOptions


def open_loader(setup: Setup) -> tuple[str, Loader]:
    """The first that finds its format at `model_path`, and its name."""
    model = setup.get(ModelOptions)
    try:
        text = model.json_model_override_args
        overrides = msgspec.json.decode(text, type=dict) if isinstance(text, str) else text
    except msgspec.DecodeError as error:
        raise ConfigurationError(
            f"json_model_override_args must be a JSON object: {error}"
        ) from None
    context = LoaderContext(
        source=model.source(),
        config_overrides=overrides,
        seed=model.random_seed or 0,
        cache_dir=setup.get(ProcessOptions).cache_path,
    )
    entries = setup.candidates("loader", subject=context.source.path)
    for entry in entries:
        loader: Loader = setup.build(entry, context)
        if len(entries) == 1 or loader.has_weights():
            return entry.name, loader
    setup.build(entries[0], context).config()  # If this is missing too, it is no checkpoint at all.
    raise ConfigurationError(
        f"{context.source.path} holds no weights in the formats "
        f"{', '.join(entry.name for entry in entries)}. Check the path, or set load_format."
    )


def open_tokenizer(setup: Setup) -> Tokenizer:
    source = setup.get(ModelOptions).source(setup.get(FrontendOptions).tokenizer_path)
    entry = setup.choose("tokenizer", subject=source.path)
    tokenizer: Tokenizer = setup.build(entry, TokenizerContext(source=source))
    return tokenizer
