// Projects a few tokens. Memory is the limit, so the weights are read once, front to back.
//
// Strips are taken in twos. For a gate they come from the upper and the lower half of the matrix,
// as do packed ones, whose two streams keep more loads under way. Others lie side by side.
#include "project.h"

enum { PREFETCH_BYTES = 2048, STREAM_BYTES = 4096 };

struct strips {
    int64_t first[2], count[2];
    const float *x;
    int64_t x_stride;
    vec sums[2][FEW_TOKENS][LANES];  // By strip, token and row. Their lanes are yet to be added.
};

#define FOR_BOTH UNROLLED for (int i = 0; i < 2; i++)
#define FOR_TOKENS UNROLLED for (int t = 0; t < tokens; t++)

INLINE vec input(const struct strips *strips, int token, int64_t index) {
    return *(const vec *)(strips->x + token * strips->x_stride + index);
}

// The second strip may be shorter, or even empty. Then the row before stands in.
INLINE int64_t row_number(const struct strips *strips, int i, int64_t r) {
    return strips->first[i] + least(r, strips->count[i] - 1);
}

// These need little work, and come fastest as one stream: a strip, the other, and then the next.
INLINE void plain_rows(int64_t type, int tokens, const struct matrix *matrix, struct strips *strips) {
    int64_t inputs = matrix->inputs, row_bytes = bytes_of(type, inputs);
    bool adjacent = strips->first[1] == strips->first[0] + LANES;
    for (int i = 0; i < 2; i++) {
        int64_t end = (strips->first[i] + strips->count[i]) * row_bytes;
        int64_t next = i ? strips->first[0] + LANES : strips->first[1];
        int64_t jump = adjacent ? 0 : next * row_bytes - end;
        for (int64_t r = 0; r < strips->count[0]; r++) {
            int64_t number = row_number(strips, i, r), at = 0;
            const char *row = row_of(matrix, number);
            vec sums[FEW_TOKENS][2] = {0};
            for (; at + 32 <= inputs; at += 32) {
                UNROLLED for (int line = 0; line < bytes_of(type, 32); line += 64) {
                    int64_t ahead = number * row_bytes + bytes_of(type, at) + line + STREAM_BYTES;
                    prefetch_once(matrix->data, ahead < end ? ahead : ahead + jump);
                }
                UNROLLED for (int v = 0; v < 32 / LANES; v++) {
                    vec weights = load(type, row, at + v * LANES);
                    FOR_TOKENS sums[t][v % 2] += weights * input(strips, t, at + v * LANES);
                }
            }
            for (; at < inputs; at += LANES) {
                vec weights = load_until(type, row, at, inputs);
                FOR_TOKENS sums[t][0] += weights * input(strips, t, at);
            }
            FOR_TOKENS strips->sums[i][t][r] = sums[t][0] + sums[t][1];
        }
    }
}

// `size` is that of a group. Without offsets, a group's sum is scaled once.
INLINE void packed_rows(
    int64_t type, int tokens, int64_t size, bool has_offsets, const struct matrix *matrix,
    struct strips *strips
) {
    int64_t groups = matrix->inputs / size, total = matrix->rows * groups;
    const float *table = matrix->table;
    float scales[2][groups + LANES], offsets[2][groups + LANES];
    for (int64_t r = 0; r < strips->count[0]; r++) {
        const char *rows[2];
        FOR_BOTH {
            int64_t row = row_number(strips, i, r), first = row * groups;
            rows[i] = row_of(matrix, row);
            load_groups(matrix, matrix->scales, first, groups, total, scales[i]);
            if (has_offsets) load_groups(matrix, matrix->offsets, first, groups, total, offsets[i]);
        }
        vec sums[2][FEW_TOKENS] = {0};
        for (int64_t group = 0; group < groups; group++) {
            vec parts[2][FEW_TOKENS];
            FOR_BOTH FOR_TOKENS parts[i][t] = splat(-0.f);
            _Pragma("GCC unroll 4") for (int64_t offset = 0; offset < size; offset += LANES) {
                int64_t at = group * size + offset;
                FOR_BOTH {
                    if (offset % 64 == 0) prefetch(rows[i], bytes_of(type, at) + PREFETCH_BYTES);
                    vec weights = load_codes(type, rows[i], at, table);
                    if (has_offsets) weights = weights * scales[i][group] + offsets[i][group];
                    FOR_TOKENS parts[i][t] += weights * input(strips, t, at);
                }
            }
            FOR_BOTH FOR_TOKENS sums[i][t] += parts[i][t] * (has_offsets ? 1 : scales[i][group]);
        }
        FOR_BOTH FOR_TOKENS strips->sums[i][t][r] = sums[i][t];
    }
}

INLINE void rows_as(int64_t type, int tokens, const struct matrix *matrix, struct strips *strips) {
    if (!is_packed(type))
        plain_rows(type, tokens, matrix, strips);
    else if (type != E4M3 && matrix->group == 32 && !matrix->offsets)
        packed_rows(type, tokens, 32, false, matrix, strips);
    else
        packed_rows(type, tokens, matrix->group, true, matrix, strips);
}

INLINE void rows_for(int tokens, const struct matrix *matrix, struct strips *strips) {
    switch (matrix->type) {
    case FLOAT32: rows_as(FLOAT32, tokens, matrix, strips); break;
    case BFLOAT16: rows_as(BFLOAT16, tokens, matrix, strips); break;
    case INT8: rows_as(INT8, tokens, matrix, strips); break;
    case E4M3: rows_as(E4M3, tokens, matrix, strips); break;
    case INT4: rows_as(INT4, tokens, matrix, strips); break;
    case TABLE: rows_as(TABLE, tokens, matrix, strips); break;
    }
}

// Three tokens are computed as four.
static __attribute__((noinline)) void multiply(
    const struct matrix *matrix, int64_t tokens, struct strips *strips
) {
    if (strips->count[0] < LANES) memset(strips->sums, 0, sizeof strips->sums);
    switch (tokens) {
    case 1: rows_for(1, matrix, strips); break;
    case 2: rows_for(2, matrix, strips); break;
    default: rows_for(FEW_TOKENS, matrix, strips); break;
    }
}

static struct matrix expert_of(struct matrix stack, int64_t expert) {
    int64_t rows_before = expert * stack.rows;
    stack.data = row_of(&stack, rows_before);
    if (!is_packed(stack.type)) return stack;
    int64_t groups_before = rows_before * (stack.inputs / stack.group);
    stack.scales = element(stack.scale_type, stack.scales, groups_before);
    if (stack.offsets) stack.offsets = element(stack.scale_type, stack.offsets, groups_before);
    return stack;
}

INLINE int64_t upper_rows(const struct project *op) { return divide_up(op->weight.rows, 2); }

// Writes `count` outputs from `first` on. `up` matters only if there is a gate.
INLINE void finish(
    const struct project *op, const void *bias, int64_t token, int64_t first, int64_t count,
    vec sum, vec up
) {
    int64_t outputs = num_outputs(op), end = first + count;
    if (bias) sum += load_until(op->type, bias, first, end);
    if (op->gating.activation) {
        if (bias) up += load_until(op->type, bias, outputs + first, outputs + end);
        sum = gated(&op->gating, sum, up);
    }
    void *out = element(op->out_type, op->out, token * outputs);
    if (op->accumulate) sum += load_until(op->out_type, out, first, end);
    store_until(op->out_type, out, first, end, sum);
}

static void project_strips(const void *argument, int64_t item) {
    const struct project *op = argument;
    int64_t upper = upper_rows(op), per_matrix = divide_up(upper, LANES), tokens = op->tokens;
    int64_t choice = item / per_matrix, first = item % per_matrix * LANES;
    struct matrix matrix = op->weight;
    const void *bias = op->bias;
    struct strips strips;
    strips.x = op->scratch, strips.x_stride = padded_inputs(op);
    bool adjacent = !op->gating.activation && !is_packed(matrix.type);
    FOR_BOTH {
        strips.first[i] = adjacent ? least(2 * first + i * LANES, matrix.rows) : first + i * upper;
        strips.count[i] = least(LANES, (i || adjacent ? matrix.rows : upper) - strips.first[i]);
    }
    if (op->experts) {
        matrix = expert_of(matrix, op->experts[choice]);
        if (bias) bias = element(op->type, bias, op->experts[choice] * matrix.rows);
        strips.x += choice / op->top_k * strips.x_stride, tokens = 1;
    }
    multiply(&matrix, tokens, &strips);
    for (int64_t t = 0; t < tokens; t++) {
        vec sums[2];
        FOR_BOTH sums[i] = sum_each(strips.sums[i][t]);
        for (int i = 0; i < (op->gating.activation ? 1 : 2); i++)
            finish(op, bias, choice + t, strips.first[i], strips.count[i], sums[i], sums[1]);
    }
}

static void widen_input(const void *argument, int64_t token) {
    const struct project *op = argument;
    int64_t stride = padded_inputs(op);
    float *out = (float *)op->scratch + token * stride;
    struct normed row = input_of(op, token);
    for (int64_t at = 0; at < stride; at += LANES) store(FLOAT32, out, at, load_normed(&row, at));
    // What was left there might be subnormal, which is slow.
    if (op->tokens == 3 && token == 2) memset(out + stride, 0, stride * sizeof *out);
}

struct stages few_token_stages(const struct project *op) {
    int64_t choices = op->experts ? op->tokens * op->top_k : 1;
    return (struct stages){
        {widen_input, op->tokens},
        {project_strips, choices * divide_up(upper_rows(op), LANES)},
    };
}

struct stages project_stages(const struct project *op) {
    if (!op->tokens) return (struct stages){0};
    return op->experts || op->tokens <= FEW_TOKENS ? few_token_stages(op) : many_token_stages(op);
}
