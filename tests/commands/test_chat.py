"""`graftwork chat`."""

import os
import pty
import signal
import socket
import subprocess
import sys
import threading

import pytest

from tests.support.mock_server import event, mock_server

GREEDY = ["--temperature=0", "--max-tokens=6", "--system=Be brief."]


def delta(text, reason=None):
    return event({"choices": [{"delta": {"content": text}, "finish_reason": reason}]})


def test_a_server_and_a_model_hold_the_same_conversation(graftwork, served, model_flags):
    messages, expected = [{"role": "system", "content": "Be brief."}], ""
    for text in ("Hello", "안녕 {{ x }}"):
        messages.append({"role": "user", "content": text})
        answer = served.openai.chat.completions.create(
            model="m", messages=messages, temperature=0, max_tokens=6
        )
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        expected += messages[-1]["content"] + "\n"
    typed = "Hello\r\n\n안녕 {{ x }}\n/exit\nUnread\n"
    for partner in (["--url", served.url], model_flags):
        status, out, err = graftwork("chat", *partner, *GREEDY, stdin=typed)
        assert (status, out) == (0, expected)
        assert "--max-tokens" in err


def test_clear_keeps_only_the_system_message_and_the_key_is_sent(graftwork):
    with mock_server(lambda body: (200, [b": ping\n\n", delta("Hi", "stop")])) as server:
        flags = ["--url", f"{server.url}/v1/", "--api-key=k", "--system=S"]
        assert graftwork("chat", *flags, stdin="a\nb\n/clear\nc").out == "Hi\n" * 3
    said = [[message["content"] for message in body["messages"]] for *_, body in server.seen]
    assert said == [["S", "a"], ["S", "a", "Hi", "b"], ["S", "c"]]
    assert server.seen[0][:2] == ("/v1/chat/completions", "Bearer k")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, [b'{"error": "Unauthorized"}']), "--api-key"),
        ((400, [b'{"message": "Too long."}']), "400: Too long."),
        ((200, [delta("Hi"), event({"error": {"message": "It broke."}})]), "It broke."),
        ((200, [delta("Hi")]), "ended the reply early"),
        ((200, [b"data: <html>\n\n"]), "not a chat stream"),
    ],
)
def test_a_failed_reply_fails_a_piped_chat(graftwork, answer, message):
    with mock_server(lambda body: answer) as server:
        status, _, err = graftwork("chat", "--url", server.url, stdin="a\nb\n")
    assert (status, len(server.seen)) == (1, 1)
    assert message in err


def test_mistakes_in_the_flags_name_the_way_out(graftwork):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert "graftwork serve" in graftwork("chat", "--url", url).err
        assert "--dtype can't" in graftwork("chat", "--url", url, "--dtype=half").err
        assert "http://" in graftwork("chat", "--url", url.removeprefix("http://")).err


def test_at_a_terminal_ctrl_c_ends_only_the_reply_and_escapes_are_not_obeyed():
    over = threading.Event()

    def pieces(body):
        yield delta(f"\x1b[2Jpart{len(body['messages'])}")
        over.wait(30)

    def read_until(text, shown=b""):
        while text not in shown:
            shown += os.read(terminal, 1024)
        return shown

    terminal, line = pty.openpty()
    with mock_server(lambda body: (200, pieces(body))) as server:
        command = [sys.executable, "-m", "graftwork", "chat", "--url", server.url]
        chat = subprocess.Popen(command, stdin=line, stdout=line, stderr=line)
        try:
            os.close(line)
            for expected in (b"part1", b"part3"):
                read_until(b"> ")
                os.write(terminal, b"go\n")
                assert b"\x1b[2J" not in read_until(expected)
                chat.send_signal(signal.SIGINT)
            read_until(b"> ")
            os.write(terminal, b"\x04")
            chat.wait(30)
        finally:
            chat.kill()
            over.set()
    os.close(terminal)
    assert chat.returncode == 0


def test_thinking_goes_to_standard_error_and_is_not_sent_back(graftwork):
    thought = event({"choices": [{"delta": {"reasoning_content": "Hmm."}}]})
    with mock_server(lambda body: (200, [thought, delta("Hi", "stop")])) as server:
        _, out, err = graftwork("chat", "--url", server.url, stdin="a\nb\n")
    assert (out, err) == ("Hi\n" * 2, "Hmm.\n\n" * 2)
    assert server.seen[1][2]["messages"][1] == {"role": "assistant", "content": "Hi"}


def test_a_local_model_thinks_apart_from_its_reply(graftwork, model_flags, tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text("{{ messages[-1].content }}<think>")
    flags = [*model_flags, *GREEDY, "--chat-template", str(template)]
    plain = graftwork("chat", *flags, stdin="Hello").out.strip()
    _, out, err = graftwork("chat", *flags, "--reasoning-parser=auto", stdin="Hello")
    assert (out, bool(plain)) == ("\n", True)
    assert "".join(filter(str.isprintable, plain)) in "".join(filter(str.isprintable, err))
