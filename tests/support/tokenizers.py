"""A SentencePiece tokenizer in Llama 2's style, trained on the spot."""

import json

from graftwork.api import Source, TokenizerContext
from graftwork.registry import Setup

SENTENCES = [
    "Hello, world! The quick brown fox jumps over the lazy dog.",
    "Near the end of the text there is a stop, and more words follow it.",
    "Name a colour: the user asks and the assistant answers.",
]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "[{{ message.role }}] {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)


def write_sentencepiece(directory, **settings):
    """Write tokenizer.model with byte fallback, and return the directory as a string."""
    from sentencepiece import SentencePieceTrainer

    with (directory / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            num_threads=1,
            minloglevel=2,
        )
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "legacy": False,
        "clean_up_tokenization_spaces": True,
        "model_max_length": 16,
        "chat_template": TEMPLATE,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config | settings))
    (directory / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return str(directory)


def load_tokenizer(source, name="huggingface", **options):
    setup = Setup(options)
    source = source if isinstance(source, Source) else Source(path=str(source))
    return setup.build(setup.lookup("tokenizer", name), TokenizerContext(source=source))
