"""The suites for tokenizers and detokenizers."""

import copy
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from graftwork.api import (
    Chat,
    DetokenizerContext,
    RequestError,
    Source,
    TextDelta,
    TextRequest,
    TextStream,
    Tokenizer,
    TokenizerContext,
)
from graftwork.testing.base import Contract

_TEXTS = [
    "Hello, world!",
    "It 's not cleaned up , is it ?",
    "two  spaces\n\n\ta tab and a last space ",
    "안녕하세요 🦜🫠 café",
]
_QUESTION = {"role": "user", "content": "Name a colour."}


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode([text], add_special_tokens=False)[0]


class TokenizerContract(Contract):
    """Also override the `path` fixture."""

    kind = "tokenizer"

    @pytest.fixture
    def path(self) -> str:
        """A tokenizer that can spell any text, and has an EOS token and a chat template."""
        raise NotImplementedError(f"{type(self).__name__} must override the path fixture")

    @pytest.fixture
    def tokenizer(self, path: str) -> Tokenizer:
        """That of `path`."""
        tokenizer: Tokenizer = self.build(TokenizerContext(source=Source(path=path)))
        return tokenizer

    def test_text_survives_a_round_trip(self, tokenizer: Tokenizer) -> None:
        for text in [*_TEXTS, "", "many words " * 10_000]:
            assert tokenizer.decode(_ids(tokenizer, text)) == text
        assert [tokenizer.decode(ids) for ids in tokenizer.encode(_TEXTS)] == _TEXTS

    def test_a_batch_is_not_padded(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.encode(_TEXTS) == [tokenizer.encode([text])[0] for text in _TEXTS]
        assert tokenizer.encode([]) == []

    def test_special_tokens_can_be_skipped_and_unknown_ids_are(self, tokenizer: Tokenizer) -> None:
        ids, eos = _ids(tokenizer, "Hello"), tokenizer.eos_token_ids[0]
        assert tokenizer.decode([*ids, eos]) == "Hello"
        assert tokenizer.decode([*ids, eos], skip_special_tokens=False) != "Hello"
        assert tokenizer.decode([*ids, 10**7], skip_special_tokens=False) == "Hello"
        assert tokenizer.token_bytes(10**7) == b""

    def test_a_cut_character_harms_no_other(self, tokenizer: Tokenizer) -> None:
        text = "a🦜🫠안녕🦜"
        ids = _ids(tokenizer, text)
        for cut in range(1, len(ids)):
            head = tokenizer.decode(ids[:cut]).rstrip("\ufffd")
            tail = tokenizer.decode(ids[cut:]).lstrip("\ufffd")
            assert text.startswith(head)
            assert text.endswith(tail)
            assert len(head) + len(tail) >= len(text) - 1

    def test_token_bytes_join_into_the_text(self, tokenizer: Tokenizer) -> None:
        for text in _TEXTS:
            first, *rest = ids = _ids(tokenizer, f"a {text}")
            joined = tokenizer.decode([first]).encode() + b"".join(map(tokenizer.token_bytes, rest))
            assert joined == tokenizer.decode(ids).encode()

    def test_the_vocabulary_holds_each_tokens_bytes(self, tokenizer: Tokenizer) -> None:
        ids = {*range(300), *(i for text in _TEXTS for i in _ids(tokenizer, text))}
        ids.update(tokenizer.special_ids)
        tokens = tokenizer.vocabulary(max(ids) + 1)
        assert {i: tokens[i] for i in ids} == {i: tokenizer.token_bytes(i) for i in ids}
        assert tokenizer.decode(list(tokenizer.special_ids)) == ""

    def test_refuses_lone_surrogates(self, tokenizer: Tokenizer) -> None:
        with pytest.raises(RequestError):
            tokenizer.encode(["fine", "\ud83d"])
        with pytest.raises(RequestError):
            tokenizer.encode_chat(Chat(messages=[{"role": "user", "content": "\ud83d"}]))

    def test_a_chat_holds_its_turns_and_no_doubled_start(self, tokenizer: Tokenizer) -> None:
        ids = tokenizer.encode_chat(Chat(messages=[_QUESTION]))
        assert _QUESTION["content"] in tokenizer.decode(ids)
        assert ids[0] != ids[1]

    def test_text_parts_equal_plain_content(self, tokenizer: Tokenizer) -> None:
        messages = [{"role": "user", "content": [{"type": "text", "text": _QUESTION["content"]}]}]
        untouched = copy.deepcopy(messages)
        plain = tokenizer.encode_chat(Chat(messages=[_QUESTION]))
        assert tokenizer.encode_chat(Chat(messages=messages)) == plain
        assert messages == untouched

    def test_a_message_is_not_a_template(self, tokenizer: Tokenizer) -> None:
        content = "{{ 6 * 7 }} {% if %}"
        ids = tokenizer.encode_chat(Chat(messages=[{"role": "user", "content": content}]))
        assert content in tokenizer.decode(ids)

    def test_continues_a_final_message(self, tokenizer: Tokenizer) -> None:
        messages = [_QUESTION, {"role": "assistant", "content": "I choose"}]
        for carry_on in (True, False):
            ids = tokenizer.encode_chat(Chat(messages=messages, continue_final_message=carry_on))
            text = tokenizer.decode(ids, skip_special_tokens=False)
            assert text.endswith("I choose") == carry_on

    def test_refuses_malformed_chats(self, tokenizer: Tokenizer) -> None:
        unknown_part = {"role": "user", "content": [{"type": "no_such_part"}]}
        for messages in ([], [{"content": "no role"}], [unknown_part]):
            with pytest.raises(RequestError):
                tokenizer.encode_chat(Chat(messages=messages))

    def test_threads_do_not_disturb_each_other(self, tokenizer: Tokenizer) -> None:
        def work(number: int) -> object:
            text = _TEXTS[number % len(_TEXTS)] * number
            (ids,) = tokenizer.encode([text], add_special_tokens=number % 2 == 0)
            chat = tokenizer.encode_chat(Chat(messages=[{"role": "user", "content": text}]))
            return ids, chat, tokenizer.decode(chat, skip_special_tokens=number % 3 == 0)

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(48))) == [work(number) for number in range(48)]


class _ToyTokenizer(Tokenizer):
    """Bytes and a few longer pieces. As with SentencePiece, a text's first space is dropped."""

    pieces = [*(bytes([byte]) for byte in range(256)), b" the", b" end", b"\x9c\xf0\x9f", b"<eos>"]
    eos_token_ids = (len(pieces) - 1,)

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        return [list(self._split(b" " + text.encode())) if text else [] for text in texts]

    def _split(self, data: bytes) -> Iterator[int]:
        while data:
            token_id = next(
                (i for i in (256, 257, 258) if data.startswith(self.pieces[i])), data[0]
            )
            yield token_id
            data = data[len(self.pieces[token_id]) :]

    def encode_chat(self, chat: Chat) -> list[int]:
        raise RequestError("This tokenizer has no chat template.")

    def decode(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
    ) -> str:
        eos = b"<eos> " if spaces_between_special_tokens else b"<eos>"
        pieces = [*self.pieces[:-1], b"" if skip_special_tokens else eos]
        data = b"".join(pieces[token_id] for token_id in token_ids if token_id < len(pieces))
        return data.decode(errors="replace").removeprefix(" ")


class DetokenizerContract(Contract):
    """Runs on a toy vocabulary, unless the `tokenizer` fixture is overridden."""

    kind = "detokenizer"

    @pytest.fixture
    def tokenizer(self) -> Tokenizer:
        """The one that the detokenizer is given."""
        return _ToyTokenizer(TokenizerContext(source=Source(path="")))

    @pytest.fixture(autouse=True)
    def _start(self, _discover: None, tokenizer: Tokenizer) -> None:
        self.detokenizer = self.build(DetokenizerContext(tokenizer=tokenizer))

    def open(self, **request: Any) -> TextStream:
        """A stream, for these fields of a `TextRequest`."""
        stream: TextStream = self.detokenizer.open(TextRequest(**request))
        return stream

    def outcome(self, ids: Sequence[int], **request: Any) -> TextDelta:
        """The joined deltas, having checked that the size of the pushes makes no difference."""
        whole = self.open(**request).push(ids, final=True)
        for size in (1, 2, 3, 7):
            stream, deltas = self.open(**request), []
            for start in range(0, len(ids) + size, size):
                deltas.append(stream.push(ids[start : start + size], final=start >= len(ids)))
                if deltas[-1].matched is not None:
                    break
            text = "".join(delta.text for delta in deltas)
            assert TextDelta(text, sum(d.num_tokens for d in deltas), deltas[-1].matched) == whole
        return whole

    def test_streams_only_whole_characters(self, tokenizer: Tokenizer) -> None:
        for text in _TEXTS:
            ids = _ids(tokenizer, text * 5)
            assert self.outcome(ids) == TextDelta(text * 5, len(ids))

    def test_shows_text_as_soon_as_it_is_safe(self, tokenizer: Tokenizer) -> None:
        ids = _ids(tokenizer, _TEXTS[-1])
        for stream in (self.open(), self.open(stop=["END"]), self.open(stop_regex=[r"\d+"])):
            shown = ""
            for count, token_id in enumerate(ids, 1):
                shown += stream.push([token_id]).text
                assert shown == tokenizer.decode(ids[:count]).rstrip("\ufffd")

    def test_output_continues_the_prompt(self, tokenizer: Tokenizer) -> None:
        text = "Say the  end 안녕 🦜🫠 of the text"
        ids = _ids(tokenizer, text)
        for cut in range(len(ids) + 1):
            prompt = tokenizer.decode(ids[:cut]).rstrip("\ufffd")
            for specials in ([], [tokenizer.eos_token_ids[0]] * 40):
                assert (
                    prompt + self.outcome(ids[cut:], prompt_ids=ids[:cut] + specials).text == text
                )

    @pytest.mark.parametrize(("skip", "spaces"), [(True, True), (False, True), (False, False)])
    def test_any_ids_give_the_tokenizers_text(
        self, tokenizer: Tokenizer, skip: bool, spaces: bool
    ) -> None:
        options = {"skip_special_tokens": skip, "spaces_between_special_tokens": spaces}
        pool = [*_ids(tokenizer, "the  end 안🦜🫠\ufffd"), tokenizer.eos_token_ids[0], 10**7]
        rng = random.Random(0)
        for _ in range(30):
            ids = rng.choices(pool, k=60)
            assert self.outcome(ids, **options).text == tokenizer.decode(ids, **options)

    @pytest.mark.parametrize(
        ("request_fields", "text", "seen", "matched"),
        [
            ({"stop": ["the end of"]}, "Near ", "Near the end of", "the end of"),
            ({"stop": ["he e"], "keep_stop": True}, "Near the e", "Near the e", "he e"),
            ({"stop": ["Near"]}, "", "Near", "Near"),
            ({"stop": ["42", "🦜"]}, "Near the end of ", "Near the end of 🦜", "🦜"),
            ({"stop": ["nd", "the end"]}, "Near ", "Near the end", "the end"),
            ({"stop": ["aab"]}, "Near the end of 🦜 a", "🦜 aaab", "aab"),
            ({"stop_regex": [r"a+b \d"]}, "Near the end of 🦜 ", "aaab 4", r"a+b \d"),
            ({"stop_regex": ["e.d"], "keep_stop": True}, "Near the end", "the end", "e.d"),
            ({"stop_regex": ["(?<=the )end"]}, "Near the ", "the end", "(?<=the )end"),
            ({"stop_regex": [r" \bof"]}, "Near the end", "end of", r" \bof"),
            ({"stop": ["end"], "stop_regex": ["t.. end"]}, "Near ", "the end", "t.. end"),
        ],
    )
    def test_ends_at_the_first_stop(
        self,
        tokenizer: Tokenizer,
        request_fields: dict[str, Any],
        text: str,
        seen: str,
        matched: str,
    ) -> None:
        ids = _ids(tokenizer, "Near the end of 🦜 aaab 42 and more")
        count = next(n for n in range(len(ids)) if seen in tokenizer.decode(ids[:n]))
        assert self.outcome(ids, **request_fields) == TextDelta(text, count, matched)

    @pytest.mark.parametrize("field", ["stop", "stop_regex"])
    def test_releases_a_false_start(self, tokenizer: Tokenizer, field: str) -> None:
        start, whole = _ids(tokenizer, "Near the end"), _ids(tokenizer, "Near the end is")
        for rest, final, released in ((whole[len(start) :], False, " is"), ([], True, "")):
            stream = self.open(**{field: ["the end of"]})
            assert stream.push(start).text == "Near "
            assert stream.push(rest, final=final) == TextDelta("the end" + released, len(rest))

    def test_stops_ignore_the_prompt(self, tokenizer: Tokenizer) -> None:
        prompt, whole = _ids(tokenizer, "Near the"), _ids(tokenizer, "Near the end")
        stops = {"stop": ["Near", "the end"], "stop_regex": ["e e"]}
        delta = self.outcome(whole[len(prompt) :], prompt_ids=prompt, **stops)
        assert (delta.text, delta.matched) == (" end", None)

    def test_refuses_a_malformed_pattern(self) -> None:
        with pytest.raises(RequestError):
            self.open(stop_regex=["(unclosed"])

    def test_streams_share_nothing(self, tokenizer: Tokenizer) -> None:
        rows = [_ids(tokenizer, text) for text in _TEXTS]
        streams, shown = [self.open(stop=["e!"]) for _ in rows], ["" for _ in rows]
        for position in range(max(map(len, rows))):
            for index, ids in enumerate(rows):
                shown[index] += streams[index].push(ids[position : position + 1]).text
        assert shown == _TEXTS
