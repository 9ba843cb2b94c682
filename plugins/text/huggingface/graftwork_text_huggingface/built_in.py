"""Chat templates by SGLang's names, for models from before checkpoints had their own."""

_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPLIT_OFF_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% set turns = messages if system is none else messages[1:] %}"
    "{% if not turns or turns | rejectattr('role', 'in', ['user', 'assistant']) | list %}"
    "{{ raise_exception('It takes turns of user and assistant, after at most one of system.') }}"
    "{% endif %}"
)
_LLAMA_2 = (
    "{% for turn in turns %}"
    "{% if turn.role == 'user' %}"
    "[INST] {% if loop.first and system %}<<SYS>>\n{{ system }}\n<</SYS>>\n\n{% endif %}"
    "{{ turn.content }} [/INST]"
    "{% else %}{{ ' ' ~ turn.content }} {{ eos_token }}{{ bos_token }}{% endif %}"
    "{% endfor %}"
)
_VICUNA = (
    '{{ system or "A chat between a curious user and an artificial intelligence assistant. The '
    "assistant gives helpful, detailed, and polite answers to the user's questions.\" }}{{ ' ' }}"
    "{% for turn in turns %}"
    "{{ turn.role | upper }}: {{ turn.content }}{{ ' ' if turn.role == 'user' else eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
BUILT_IN = {
    "chatml": _CHATML,
    "llama-2": _SPLIT_OFF_SYSTEM + _LLAMA_2,
    "vicuna_v1.1": _SPLIT_OFF_SYSTEM + _VICUNA,
}
"""Each lacks the first BOS, which only some tokenizers want."""
