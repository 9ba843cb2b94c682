// Ops that take each token by itself.
#include "formulas.h"
#include "stages.h"

static void norm_row(const void *argument, int64_t token) {
    const struct rowwise *op = argument;
    const void *x = element(op->type, op->x, token * op->x_stride);
    void *out = element(op->type, op->out, token * op->width);
    store_normed(op->type, out, normed(op->type, x, op->width, op->norm, op->eps));
}

static void gate_row(const void *argument, int64_t token) {
    const struct rowwise *op = argument;
    int64_t type = op->type, width = op->width;
    const void *x = element(type, op->x, token * op->x_stride);
    void *out = element(type, op->out, token * width);
    for (int64_t at = 0; at < width; at += LANES) {
        vec gate = load_until(type, x, at, width), up = load_until(type, x, width + at, 2 * width);
        store_until(type, out, at, width, gated(&op->gating, gate, up));
    }
}

struct stages rowwise_stages(const struct rowwise *op) {
    return (struct stages){.first = {op->kind == NORM ? norm_row : gate_row, op->tokens}};
}

INLINE void rotate(const struct heads *op, struct normed head, const float *angles, void *out) {
    int64_t half = op->table_width / 2;
    for (int64_t at = 0; at < half; at += LANES) {
        vec first = load_normed(&head, at), cos = load_until(FLOAT32, angles, at, half);
        vec second = load_normed(&head, half + at);
        vec sin = load_until(FLOAT32, angles, half + at, 2 * half);
        store_until(op->type, out, at, half, first * cos - second * sin);
        store_until(op->type, out, half + at, 2 * half, second * cos + first * sin);
    }
    for (int64_t at = 2 * half; at < op->head_dim; at += LANES)
        store_until(op->type, out, at, op->head_dim, load_normed(&head, at));
}

static void finish_heads(const void *argument, int64_t token) {
    const struct heads copy = *(const struct heads *)argument, *op = &copy;
    int64_t type = op->type, width = op->head_dim, bytes = width * size_of(type);
    const char *x = element(type, op->qkv, token * (op->heads + 2 * op->kv_heads) * width);
    const float *angles = op->table + op->positions[token] * op->table_width;
    for (int64_t head = 0; head < op->heads; head++, x += bytes) {
        void *out = element(type, op->queries, (token * op->heads + head) * width);
        rotate(op, normed(type, x, width, op->query_norm, op->query_eps), angles, out);
    }
    int64_t place = op->slots[token] * op->kv_heads * width;
    for (int64_t head = 0; head < op->kv_heads; head++, x += bytes) {
        void *out = element(type, op->keys, place + head * width);
        rotate(op, normed(type, x, width, op->key_norm, op->key_eps), angles, out);
    }
    memcpy(element(type, op->values, place), x, op->kv_heads * bytes);
}

struct stages heads_stages(const struct heads *op) {
    return (struct stages){.first = {finish_heads, op->tokens}};
}
