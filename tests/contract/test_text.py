import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from graftwork.testing import DetokenizerContract, TokenizerContract
from tests.support.tokenizers import load_tokenizer, write_sentencepiece


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return write_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "slow"])
def real_tokenizer(request, smollm, sentencepiece):
    path = smollm if request.param == "byte-level" else sentencepiece
    return load_tokenizer(path, tokenizer_mode="slow" if request.param == "slow" else "auto")


class TestHuggingFace(TokenizerContract):
    provider = "huggingface"

    @pytest.fixture
    def tokenizer(self, real_tokenizer):
        return real_tokenizer


class TestHuggingFaceWithChatML(TokenizerContract):
    provider = "huggingface"
    options = {"chat_template": "chatml"}

    @pytest.fixture
    def path(self, sentencepiece):
        return sentencepiece


class TestIncremental(DetokenizerContract):
    provider = "incremental"


class TestIncrementalWithRealTokenizers(DetokenizerContract):
    provider = "incremental"

    @pytest.fixture
    def tokenizer(self, real_tokenizer):
        return real_tokenizer


def test_text_is_split_as_tokenizer_json_says_whatever_its_class(tmp_path):
    """Like SmolLM2, this one sets digits apart first, which GPT-2's class doesn't."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    stated = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("Ċ", "Ċ")]))
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    stated.pre_tokenizer, stated.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    stated.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "GPT2Tokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    text, tokenizer = "1.\n\n2.", load_tokenizer(tmp_path)
    assert "ĊĊ" in stated.encode(text).tokens
    tokenizer.save(tmp_path / "saved")
    for each in (tokenizer, load_tokenizer(tmp_path / "saved")):
        assert each.encode([text]) == [stated.encode(text).ids]
