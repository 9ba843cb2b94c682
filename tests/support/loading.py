"""What the loaders' tests share."""

from graftwork.api import Chat
from graftwork.cli import main
from tests.support.engines import GREEDY, PROMPT, small_engine

CHAT = Chat(messages=[{"role": "user", "content": "Hi, 한글"}])


def outputs(engine):
    """Tokens with their exact logprobs."""
    result = engine.generate(input_ids=PROMPT, sampling_params=GREEDY, return_logprob=True)
    return result["meta_info"]["output_token_logprobs"]


def behaviour(path, **options):
    with small_engine(path, **options) as engine:
        return outputs(engine), engine.tokenizer and engine.tokenizer.encode_chat(CHAT)


def shard(model, output, *flags):
    assert main(["shard", str(output), "--model", str(model), "--device", "cpu", *flags]) == 0
    return output
