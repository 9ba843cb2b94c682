"""A thousand streams at once, round after round."""

import asyncio
import json
import resource

import psutil
import pytest

from tests.support.servers import Server

STREAMS, ROUNDS, TOKENS = 1000, 10, 24
PROMPTS = [[1, 40 + index, 41, 42 + index % 7] for index in range(25)]


def request_for(index):
    """Half go to each route. Those that will be dropped ask for more than they will read."""
    prompt, is_dropped = PROMPTS[index % len(PROMPTS)], index % 3 == 0
    count, sampling = 2000 if is_dropped else TOKENS, {"temperature": 0, "ignore_eos": True}
    if index % 2:
        body = {"prompt": prompt, "max_tokens": count, "return_token_ids": True, **sampling}
        return "/v1/completions", body, is_dropped
    body = {"input_ids": prompt, "sampling_params": sampling | {"max_new_tokens": count}}
    return "/generate", body, is_dropped


async def stream(port, index, all_connected):
    path, body, is_dropped = request_for(index)
    content = json.dumps(body | {"stream": True})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    await all_connected.wait()
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content)}\r\n\r\n"
    writer.write((head + content).encode())
    ids = []
    try:
        while (line := await reader.readline()) != b"data: [DONE]\n":
            assert line, "the stream was cut"
            if line.startswith(b"data: "):
                event = json.loads(line[6:])
                ids += event["choices"][0]["token_ids"] if index % 2 else event["output_ids"]
            if is_dropped and len(ids) >= TOKENS // 2:
                return None
    finally:
        writer.close()
    return ids


async def one_round(port):
    barrier = asyncio.Barrier(STREAMS)
    return await asyncio.gather(*(stream(port, index, barrier) for index in range(STREAMS)))


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("more", ["", "--tokenizer-worker-num 3 --enable-metrics"])
def test_a_thousand_streams_of_which_a_third_are_dropped(tmp_path, served_model, more):
    import torch
    from transformers import AutoModelForCausalLM

    model, ids = AutoModelForCausalLM.from_pretrained(served_model), torch.tensor(PROMPTS)
    for _ in range(TOKENS):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], dim=1)
    outputs = ids[:, -TOKENS:].tolist()
    expected = [None if i % 3 == 0 else outputs[i % len(PROMPTS)] for i in range(STREAMS)]

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * STREAMS), hard))
    flags = f"--max-running-requests {STREAMS} --max-total-tokens 400000 --stream-output"
    flags += f" --schedule-conserv 0 {more}"
    with Server(tmp_path, served_model, *flags.split()) as server:
        processes = [psutil.Process(server.ready().process.pid), *server.children()]
        memory = []
        for _ in range(ROUNDS):
            assert asyncio.run(one_round(server.port)) == expected
            state = server.wait_for_requests(running=0)
            assert state["num_free_pages"] + state["num_cached_pages"] == state["num_pages"]
            assert server.post("/flush_cache").status_code == 200
            assert server.state()["num_free_pages"] == state["num_pages"]
            memory.append([process.memory_info().rss // 2**20 for process in processes])
    print("MiB after each round:", memory)
    for sizes in zip(*memory, strict=True):
        assert max(sizes[5:]) <= max(sizes[:5]) * 1.03, memory
    assert "Traceback" not in server.log
