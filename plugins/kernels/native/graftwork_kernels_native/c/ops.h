// What Python asks for. `ops.py` declares the same fields, which all take eight bytes.
// Strides count elements. An optional pointer is null when absent.
#pragma once

#include <stdint.h>

enum type { FLOAT32, BFLOAT16, FLOAT16, INT8, E4M3, INT4, TABLE };
enum activation { NO_GATE, SILU, GELU, GELU_TANH, CLAMPED_SILU };
enum kind { PROJECT, UNPACK, NORM, GATE, HEADS, ATTEND, SAMPLE };

// A weight is `value(code) * scale + offset`, or just itself if `type` is a float's.
struct matrix {
    int64_t type, rows, inputs;
    const void *data;
    int64_t group, scale_type;
    const void *scales, *offsets;
    const float *table;
};

struct gating {
    int64_t activation;
    double alpha, limit;
};

// out (+)= gate(norm(x) @ weight.T + bias). `type` is that of x, the norm and the bias.
struct project {
    int64_t kind, type, tokens;
    const void *x;
    int64_t x_stride;
    const void *norm;
    double eps;
    struct matrix weight;
    const void *bias;
    struct gating gating;
    int64_t accumulate, out_type;
    void *out;  // Contiguous.
    // Aligned to 64 bytes, with a float for each input of each token, both rounded up to 32.
    void *scratch;
    // If given, the weight and bias are stacks. Each token has `top_k` experts, and a result each.
    const int32_t *experts;
    int64_t top_k;
};

struct unpack {
    int64_t kind, type;
    struct matrix weight;
    void *out;
};

// For NORM and GATE. `width` is that of the contiguous `out`.
struct rowwise {
    int64_t kind, type, tokens, width;
    const void *x;
    int64_t x_stride;
    const void *norm;
    double eps;
    struct gating gating;
    void *out;
};

// From the QKV projection's result: per-head norms, rotary, and the write to the pool.
struct heads {
    int64_t kind, type, tokens, heads, kv_heads, head_dim;
    const void *qkv, *query_norm, *key_norm;
    double query_eps, key_eps;
    const float *table;
    int64_t table_width;
    const int32_t *positions, *slots;
    void *queries, *keys, *values;
};

// Some tokens' queries, against the positions `start` to `end` in a row of the page table.
struct job {
    int32_t row, start, end, first_member, num_members;
};

// With `part` below zero the job is all that the token sees. Otherwise its result waits there.
struct member {
    int32_t token, position, part;
};

struct merge {
    int32_t token, first_part, num_parts;
};

// It stays in one place while its contents change, so a recorded op follows each step.
struct plan {
    int64_t num_jobs, num_lone_jobs, num_merges;
    // A lone job has one member, which sees all of its positions.
    const struct job *jobs, *lone_jobs;
    const struct member *members;
    const struct merge *merges;
    float *parts;  // [parts, heads, out_dim + 2]
};

struct attend {
    int64_t kind, type, heads, kv_heads, head_dim, out_dim, window;
    double scale, softcap;
    const void *queries, *keys, *values, *sinks;
    const int32_t *pages;
    int64_t pages_per_row, page_size;
    const struct plan *plan;
    void *out;
};

struct sample {
    int64_t kind, requests, vocab;
    const float *logits;
    const int32_t *rows, *positions;
    const float *temperature;
    const int32_t *top_k;
    const float *top_p, *min_p;
    const int64_t *seed;
    float *weights;  // [requests, vocab], unless all are greedy.
    int32_t *out;
};

// Runs `work(argument)` on up to so many threads, as OpenMP's `GOMP_parallel` does.
typedef void (*fork_threads)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

// Each op in turn. Without `fork` it uses the calling thread alone.
void graftwork_run(const void *const *ops, int64_t count, fork_threads fork, int64_t threads);
