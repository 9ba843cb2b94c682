"""The options that SGLang documents, with each of their values, by what becomes of them on a CPU.

Braces list alternatives. The first flag of a line is its subject, and the rest is what that needs.
"""

import itertools
import re

HONOURED = """
--model-path $MODEL
--download-dir $TMP
--trust-remote-code
--tokenizer-path $MODEL
--served-model-name acme
--tokenizer-mode auto
--tokenizer-mode slow --tokenizer-path $WORDS
--skip-tokenizer-init
--load-format {auto,safetensors,dummy,layered,bitsandbytes}
--dtype {auto,bfloat16,float,float32}
--dtype {half,float16} --kernel-backend torch
--kv-cache-dtype {auto,fp8_e5m2,fp8_e4m3}
--kv-cache-dtype bf16 --dtype bfloat16
--quantization {fp8,w8a8_int8,modelopt_fp4,mxfp4}
--modelopt-quant {fp8,nvfp4}
--context-length 100
--chat-template {chatml,$MODEL/chat_template.jinja}
--is-embedding
--device cpu
--stream-interval 2
--random-seed 1
--constrained-json-whitespace-pattern '[ ]?'
--watchdog-timeout 100
--{mem-fraction-static,mem-frac} 1
--max-total-tokens 512
--max-running-requests 2
--chunked-prefill-size {2,-1}
--max-prefill-tokens 64
--enable-mixed-chunk
--page-size 1
--schedule-policy {fcfs,lpm,dfs-weight,lof,random}
--enable-priority-scheduling --schedule-policy {fcfs,lof}
--schedule-low-priority-values-first --enable-priority-scheduling
--priority-scheduling-preemption-threshold 1 --enable-priority-scheduling
--schedule-conservativeness 0.3
--cpu-offload-gb 0
--{enable-hierarchical-cache,enable-hicache}
--hicache-ratio 3 --enable-hicache
--hicache-size 0.001 --enable-hicache
--hicache-write-policy {write_through,write_through_selective,write_back} --enable-hicache
--hicache-io-backend {kernel,direct} --enable-hicache
--hicache-mem-layout {layer_first,page_first,page_first_direct} --enable-hicache
--hicache-storage-backend file --enable-hicache
--hicache-storage-backend-extra-config $PREFETCHING $STORAGE
--hicache-storage-prefetch-policy {best_effort,wait_complete,timeout} $STORAGE
--{tp-size,pp-size,dp-size,ep-size,attn-dp-size,nnodes} 1
--{node-rank,base-gpu-id} 0
--{moe-runner-backend,deepep-mode} auto --model $EXPERTS
--load-balance-method auto
--disaggregation-mode null
--{attention,prefill-attention,decode-attention}-backend {torch_native,intel_amx}
--enable-deterministic-inference
--deterministic-attention-backend torch_native --enable-deterministic-inference
--speculative-algorithm NGRAM
--speculative-algorithm STANDALONE --speculative-draft-model-path $MODEL
--speculative-draft-model $MODEL --speculative-algorithm STANDALONE
--speculative-{num-steps,num-draft-tokens} 3 --speculative-algorithm NGRAM
--speculative-eagle-topk 1 --speculative-algorithm NGRAM
--speculative-accept-threshold-{single,acc} 0.5 --speculative-algorithm NGRAM
--enable-lora
--{max-loras-per-batch,max-device-loras,max-loaded-loras,max-host-loras} 9 --enable-lora
--max-lora-rank 8 --enable-lora
--lora-target-modules q_proj --enable-lora
--log-level warning
--log-requests
--log-requests-level {0,1,2,3} --log-requests
--enable-metrics
--bucket-{time-to-first-token,inter-token-latency,e2e-request-latency} 1 2 --enable-metrics
--tokenizer-metrics-allowed-custom-labels team --enable-metrics
--{prefill-only-one-req,enable-profiler,allow-auto-truncate}
--prefill-max-requests 1
--grammar-backend {xgrammar,outlines,llguidance,none}
--max-queued-requests 5
--tool-call-parser {llama3,qwen,qwen25,qwen3_coder,mistral,pythonic,deepseekv3,deepseekv31}
--tool-call-parser {glm,glm45,gpt-oss,kimi_k2,minimax-m2,step3}
--reasoning-parser {deepseek-r1,deepseek-v3,qwen3,qwen3-thinking,glm45,gpt-oss,kimi,kimi_k2}
--reasoning-parser {minimax,step3}
--json-model-override-args $OVERRIDES
--model-impl {auto,transformers}
--{disable-radix-cache,disable-overlap-schedule}
--radix-eviction-policy {lru,lfu}
--sampling-backend pytorch
--dist-timeout 60
--{enable-return-hidden-states,enable-custom-logit-processor,enable-memory-saver}
--enable-weights-cpu-backup --enable-memory-saver
--{stream-output,incremental-streaming-output}
--preferred-sampling-params $PREFERRED
--weight-version v2
--load-format pt --model $PICKLED
--moe-a2a-backend none --model $EXPERTS
"""

WARNED_OF = """
--revision main
--load-format npcache
--model-impl sglang
--sampling-backend flashinfer
--moe-runner-backend {deep_gemm,cutlass} --model $EXPERTS
--attention-backend {fa4,flashmla,cutlass_mla}
--speculative-eagle-topk 4 --speculative-algorithm NGRAM
--{enable-torch-compile,disable-custom-all-reduce}
--{disable-cuda-graph,disable-decode-cuda-graph,disable-prefill-cuda-graph}
--{cuda-graph-max-bs,cuda-graph-max-bs-decode,cuda-graph-max-bs-prefill} 8
--piecewise-cuda-graph-max-tokens 8
--{cuda-graph-bs,cuda-graph-bs-decode,cuda-graph-bs-prefill,piecewise-cuda-graph-tokens} 1 2
--enable-piecewise-cuda-graph false
--base-gpu-id 1
--enable-multimodal
--abort-on-priority-when-disabled
--enable-dp-attention
--load-balance-method {round_robin,shortest_queue,minimum_tokens,follow_bootstrap_room}
--load-balance-method {total_requests,total_tokens}
--{dist-init-addr,nccl-init-addr} 127.0.0.1:29500
--moe-a2a-backend {deepep,mooncake} --model $EXPERTS
--deepep-mode {normal,low_latency}
--disaggregation-transfer-backend fake
--disaggregation-bootstrap-port 9000
--hicache-ratio 3
--speculative-num-steps 3
--lora-backend {csgmv,triton}
--priority-scheduling-preemption-threshold 1
--{otlp-traces-endpoint,oltp-traces-endpoint} 127.0.0.1:9
"""
"""From `--disable-cuda-graph` on, only because what they tune is absent or off."""

REFUSED = {
    "--kv-cache-dtype fp4_e2m1": "Choose from",
    "--quantization {awq,gptq,awq_marlin,gptq_marlin,compressed-tensors}": "no quantization_config",
    "--modelopt-quant {int4_awq,w4a8_awq,nvfp4_awq}": "needs calibration",
    "--load-format sharded_state": "graftwork shard",
    "--load-format gguf": "holds no .gguf file",
    "--load-format remote": "is not a URL",
    "--chat-template llama-4": "one of: default, chatml",
    "--schedule-policy {routing-key,hrrn,shortest-prefill-first,uniboost}": "Usable here: dfs",
    "--enable-priority-scheduling --schedule-policy lpm": "ignores priorities",
    "--cpu-offload-gb 1": "can't do cpu_offload_gb",
    "--hicache-storage-backend {mooncake,hf3fs,nixl,aibrix,eic,dynamic} --enable-hicache": "file",
    "--disaggregation-transfer-backend ascend --disaggregation-mode decode": "Usable here",
    "--{attention,moe-runner}-backend triton": "need a GPU",
    "--lora-backend {csgmv,triton} --enable-lora": "need a GPU",
    "--speculative-algorithm {EAGLE,EAGLE3,NEXTN}": "needs speculative_draft_model_path",
    "--speculative-algorithm {DFLASH,DSPARK,UNO}": "Usable here: EAGLE",
    "--{grpc-mode,grpc-port 1}": "plain HTTP",
}
"""With words of the reason. Some are refused only for this checkpoint, or on a CPU."""

CHECKED_DRY = """
--host 127.0.0.1
--port 0
--config $CONFIG
--tokenizer-worker-num 2
--{api-key,admin-api-key} sesame
--{enable-cache-report,skip-server-warmup,return-token-ids}
--sampling-defaults {model,openai}
--{tp,tp-size,tensor-parallel-size,pp-size,pipeline-parallel-size} 2
--{dp,dp-size,data-parallel-size} 2
--{ep,ep-size,expert-parallel-size,attn-dp-size} 2 --tp 2 --model $EXPERTS
--enable-dp-attention --dp 2 --tp 2 --model $EXPERTS
--disaggregation-mode {prefill,decode}
--lora-paths {$ADAPTER,name=$ADAPTER,$PINNED}
--{tool-call-parser,reasoning-parser} auto
--enable-trace
"""
"""They need a server, more processes or other files, and run in their features' own tests."""

ELSEWHERE = """
--device {cuda,xpu,npu,hpu}
--attention-backend {flashinfer,fa3,ascend}
--disaggregation-transfer-backend {mooncake,nixl} --disaggregation-mode decode
"""
"""Each names a provider that needs hardware or a library, and says so where that is absent."""


def expand(block):
    for line in block.strip().splitlines():
        parts = re.split(r"\{(.*?)\}", line)
        choices = [part.split(",") if index % 2 else [part] for index, part in enumerate(parts)]
        yield from map("".join, itertools.product(*choices))
