import pytest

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
