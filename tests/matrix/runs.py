"""The engines that between them try every pair of features, and the pairs that are refused."""

_TABLE = """
policy     cache chunking overlap grammar    lora speculation quantization   images     determinism tp pp tier
priority   on    on       on      llguidance on   EAGLE3      gptq-reordered -          -           2  2  write_through
lpm        on    on       on      xgrammar   on   STANDALONE  awq            qwen2_5_vl -           -  -  write_back
dfs-weight on    on       on      llguidance -    NGRAM       fp8-rows       -          on          -  2  write_back
lpm        on    on       -       -          on   STANDALONE  fp8-exponents  -          -           2  -  -
-          on    -        -       -          -    STANDALONE  -              -          on          -  2  write_through
priority   -     on       -       llguidance on   NGRAM       -              idefics3   -           -  -  -
-          -     -        -       -          on   -           -              -          -           2  -  -
lof        on    -        on      -          -    EAGLE       -              -          on          -  -  write_through
-          on    on       on      llguidance -    -           -              idefics3   -           -  -  write_through
random     on    on       on      xgrammar   -    NGRAM       -              -          -           2  -  -
-          -     -        on      -          -    EAGLE       int8           idefics3   -           -  -  -
lof        -     -        on      llguidance -    -           modelopt-nvfp4 -          on          -  2  -
-          on    on       on      -          -    -           -              qwen2_5_vl on          2  2  -
"""  # noqa: E501

FEATURES, *_ROWS = (line.split() for line in _TABLE.strip().splitlines())
RUNS = [
    {feature: value for feature, value in zip(FEATURES, row, strict=True) if value != "-"}
    for row in _ROWS
]
"""Each maps the features that are on to their kinds. A policy is on if it isn't `fcfs`."""

REFUSED = {
    ("lora", "determinism"): "LoRA.* isn't deterministic.*enable_deterministic_inference",
}
"""With what the refusal must say."""
