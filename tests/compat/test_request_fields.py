"""Unknown keys of a body are passed over, so a field of SGLang's that we forgot would be too."""

import pytest

from tests.support.checkpoints import EOS_ID
from tests.support.engines import write_reciter
from tests.support.servers import serve_here

pytestmark = pytest.mark.full

KEY = "sesame"
NONSENSE = [[[{"?": None}]]]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {
    "/generate": {"text": "^"},
    COMPLETIONS: {"prompt": "^"},
    CHAT: {"messages": [{"role": "user", "content": "^"}]},
    "/v1/score": {"query": "^", "items": ["g"], "label_token_ids": [1]},
}

SAMPLING = """temperature top_k top_p min_p frequency_penalty presence_penalty repetition_penalty
logit_bias stop stop_regex stop_token_ids ignore_eos no_stop_trim skip_special_tokens
spaces_between_special_tokens regex ebnf n custom_params"""
NATIVE_SAMPLING = f"""{SAMPLING} max_new_tokens min_new_tokens json_schema structural_tag
stream_interval sampling_seed"""
REQUEST = """stream rid priority extra_key cache_salt lora_path custom_logit_processor
return_hidden_states session_params bootstrap_host bootstrap_port bootstrap_room data_parallel_rank
routed_dp_rank"""
OPENAI = f"{SAMPLING} {REQUEST} model max_tokens min_tokens seed response_format stream_options"
FIELDS = {
    "/generate": f"""{REQUEST} text input_ids input_embeds sampling_params image_data audio_data
        video_data return_logprob logprob_start_len top_logprobs_num token_ids_logprob
        return_text_in_logprobs""",
    COMPLETIONS: f"{OPENAI} prompt json_schema best_of echo logprobs",
    CHAT: f"""{OPENAI} messages max_completion_tokens chat_template_kwargs continue_final_message
        separate_reasoning stream_reasoning""",
    "/encode": "text input_ids dimensions",
    "/classify": "text input_ids",
    "/v1/rerank": "query documents top_n return_documents",
    "/v1/score": "query items label_token_ids apply_softmax item_first",
    "/tokenize": "prompt add_special_tokens",
    "/detokenize": "tokens",
    "/abort_request": "rid abort_all",
    "/pause_generation": "mode",
    "/start_profile": """output_dir start_step num_steps activities with_stack record_shapes
        profile_by_stage""",
    "/update_weights_from_disk": "model_path load_format abort_all_requests weight_version",
    "/update_weights_from_tensor": "serialized_named_tensors load_format flush_cache",
    "/init_weights_update_group": """master_address master_port rank_offset world_size group_name
        backend""",
    "/destroy_weights_update_group": "group_name",
    "/update_weights_from_distributed": """names dtypes shapes group_name flush_cache
        abort_all_requests weight_version""",
    "/release_memory_occupation": "tags",
    "/resume_memory_occupation": "tags",
    "/load_lora_adapter": "lora_name lora_path pinned",
    "/unload_lora_adapter": "lora_name",
    "/parse_function_call": "text tools tool_call_parser",
    "/separate_reasoning": "text reasoning_parser",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = write_reciter(folder := tmp_path_factory.mktemp("reciter"), [*b"^go END", EOS_ID, *b"!"])
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with serve_here(path, server_options={"admin_api_key": KEY}, max_total_tokens=256) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


def unnoticed(server, path, names, body_with):
    replies = {name: server.post(path, **body_with(name)) for name in names.split()}
    return {
        name: reply.text
        for name, reply in replies.items()
        if reply.status_code != 400 or name not in reply.text
    }


@pytest.mark.parametrize("path", FIELDS)
def test_each_field_is_read(server, path):
    valid = VALID.get(path, {})
    assert unnoticed(server, path, FIELDS[path], lambda name: valid | {name: NONSENSE}) == {}


def test_each_sampling_parameter_is_read(server):
    def body_with(name):
        return {"text": "^", "sampling_params": {name: NONSENSE}}

    assert unnoticed(server, "/generate", NATIVE_SAMPLING, body_with) == {}
    for name in NATIVE_SAMPLING.split():  # A parameter that doesn't exist is named too.
        server.call("/generate", text="^", sampling_params={name: None})


@pytest.mark.parametrize(
    ("fields", "text", "matched"),
    [
        ({}, "go END", EOS_ID),
        ({"stop_regex": "[A-Z]{2}"}, "go ", "[A-Z]{2}"),
        ({"stop": "EN", "no_stop_trim": True}, "go EN", "EN"),
        ({"stop_token_ids": [ord("N")]}, "go E", ord("N")),
        ({"ignore_eos": True}, "go END!", None),
        ({"ignore_eos": True, "skip_special_tokens": False}, "go END</s>!", None),
        ({"min_tokens": 8, "logit_bias": {ord("?"): 1}}, "go END??", None),
        ({"regex": "stay"}, "stay", EOS_ID),
        ({"ebnf": 'root ::= "stay"'}, "stay", EOS_ID),
    ],
)
def test_extensions_act_on_both_of_openais_routes(server, fields, text, matched):
    fields = {"temperature": 0, "max_tokens": 8} | fields
    [completion] = server.call(COMPLETIONS, **VALID[COMPLETIONS], **fields)["choices"]
    [reply] = server.call(CHAT, **VALID[CHAT], **fields)["choices"]
    assert (completion["text"], completion["matched_stop"]) == (text, matched)
    assert (reply["message"]["content"], reply["matched_stop"]) == (text, matched)


def test_what_the_router_adds_is_accepted(server):
    flags = "background no_logs return_bytes return_entropy return_text_in_logprobs"
    added = dict.fromkeys(flags.split(), False) | {"model": None, "log_metrics": True}
    result = server.call("/generate", text="^", sampling_params={"temperature": 0}, **added)
    assert result["text"] == "go END"
