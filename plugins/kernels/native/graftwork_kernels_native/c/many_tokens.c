// Projects many tokens. Packed weights are unpacked a strip at a time, and stay in the cache.
#include "project.h"
#include "tiles.h"

enum { TILES_AT_ONCE = 12, DEPTH_AT_ONCE = 1024 };

// By tile of tokens, then by row.
typedef token_tile strip_sums[TILES_AT_ONCE][LANES];

INLINE bool is_paired(const struct project *op) { return HAS_PAIRS && op->type == BFLOAT16; }

// How many inputs a lane holds.
INLINE int64_t per_lane(const struct project *op) { return is_paired(op) ? 2 : 1; }

INLINE token_tile *input_tile(const struct project *op, int64_t tile) {
    return (token_tile *)op->scratch + tile * (padded_inputs(op) / per_lane(op));
}

static void transpose_inputs(const void *argument, int64_t item) {
    const struct project copy = *(const struct project *)argument, *op = &copy;
    int64_t count = least(LANES, op->tokens - item * LANES), step = LANES * per_lane(op);
    int64_t depth = padded_inputs(op) / per_lane(op);
    token_tile *out = input_tile(op, item / 2);
    // A row at a time, since memory is read fastest in order. Then each square turns in place.
    for (int64_t t = 0; t < LANES; t++) {
        struct normed row = t < count ? input_of(op, item * LANES + t) : (struct normed){0};
        for (int64_t at = 0, k = t; k < depth; at += step, k += LANES) {
            vec x = load_normed(&row, at);
            out[k][item % 2] = is_paired(op) ? to_pairs(x, load_normed(&row, at + LANES)) : x;
        }
    }
    for (int64_t first = 0; first < depth; first += LANES) {
        vec square[LANES];
        UNROLLED for (int t = 0; t < LANES; t++) square[t] = out[first + t][item % 2];
        transpose(square);
        UNROLLED for (int k = 0; k < LANES; k++) out[first + k][item % 2] = square[k];
    }
}

static __attribute__((noinline)) void multiply_tile(
    bool is_half, bool paired, bool adds, token_tile *sums, const void *rows, int64_t row_stride,
    const token_tile *tokens, int64_t depth, struct ahead ahead
) {
    struct factors factors = {rows, row_stride, 1};
    const token_tile all = {splat(1), splat(1)};
    const vec *kept = adds ? all : NULL;
    if (!ahead.bytes) __builtin_unreachable();
    if (HAS_PAIRS && paired && is_half)
        add_products(1, true, sums, kept, factors, tokens, depth, ahead);
    else if (HAS_PAIRS && paired)
        add_products(2, true, sums, kept, factors, tokens, depth, ahead);
    else if (is_half)
        add_products(1, false, sums, kept, factors, tokens, depth, ahead);
    else
        add_products(2, false, sums, kept, factors, tokens, depth, ahead);
}

// A run of tokens that begins a tile.
struct span {
    int64_t first_tile, tokens;
};

INLINE int64_t num_spans(const struct project *op) {
    return divide_up(op->tokens, TILES_AT_ONCE * TILE_TOKENS);
}

// They are of about one length, since a short one would wait for its weights.
INLINE struct span span_of(const struct project *op, int64_t number) {
    int64_t tiles = divide_up(op->tokens, TILE_TOKENS), spans = num_spans(op);
    int64_t first = tiles * number / spans, end = tiles * (number + 1) / spans;
    return (struct span){first, least(end * TILE_TOKENS, op->tokens) - first * TILE_TOKENS};
}

// The products with `count` rows from `first` on. Meanwhile it fetches the strip at `next`.
static void multiply_strip(
    const struct project *op, struct span span, int64_t first, int64_t count, int64_t next,
    strip_sums sums
) {
    const struct matrix *matrix = &op->weight;
    int64_t width = per_lane(op), tiles = divide_up(span.tokens, TILE_TOKENS);
    bool is_usable = matrix->type == (is_paired(op) ? BFLOAT16 : FLOAT32);
    bool in_place = is_usable && count == LANES && matrix->inputs % width == 0;
    // The extra vector keeps the rows out of each other's cache sets.
    vec unpacked[LANES][DEPTH_AT_ONCE / LANES + 1];
    int64_t row_stride = in_place ? matrix->inputs / width : DEPTH_AT_ONCE + LANES;
    struct ahead ahead = {matrix->data, bytes_of(matrix->type, TILE_ROWS * width)};
    int64_t fetched = bytes_of(matrix->type, next * matrix->inputs);
    for (int64_t start = 0; start < matrix->inputs; start += DEPTH_AT_ONCE * width) {
        int64_t end = least(start + DEPTH_AT_ONCE * width, matrix->inputs);
        int64_t depth = divide_up(end - start, width);
        const any_float *rows = (const any_float *)unpacked;
        if (in_place) rows = element(matrix->type, row_of(matrix, first), start);
        for (int64_t r = 0; r < LANES && !in_place; r++)
            unpack_row(matrix, first + least(r, count - 1), start, end, is_paired(op), unpacked[r]);
        for (int64_t tile = 0; tile < tiles; tile++) {
            const token_tile *tokens = input_tile(op, span.first_tile + tile) + start / width;
            bool is_half = span.tokens - tile * TILE_TOKENS <= LANES;
            for (int64_t r = 0; r < LANES; r += TILE_ROWS) {
                if (!tile) {
                    ahead.data = (const void *)((uintptr_t)matrix->data + fetched);
                    fetched += depth * ahead.bytes;
                }
                multiply_tile(
                    is_half, is_paired(op), start > 0, &sums[tile][r], rows + r * row_stride,
                    row_stride, tokens, depth, ahead
                );
            }
        }
    }
}

// The sums of LANES tokens from `token` on, by row. Those of row `r` get `bias[r]`.
INLINE void by_row(strip_sums sums, int64_t token, const vec *bias, vec square[LANES]) {
    UNROLLED for (int r = 0; r < LANES; r++)
        square[r] = sums[token / TILE_TOKENS][r][token / LANES % 2];
    if (bias) UNROLLED for (int r = 0; r < LANES; r++) square[r] += (*bias)[r];
}

// Writes `count` outputs from `first` on, for `tokens` tokens from `token` on.
INLINE void write_square(
    const struct project *op, int64_t type, int64_t token, int64_t tokens, int64_t first,
    int64_t count, const vec square[LANES]
) {
    int64_t outputs = num_outputs(op);
    UNROLLED for (int t = 0; t < LANES; t++) {
        if (t == tokens) break;
        void *out = element(type, op->out, (token + t) * outputs + first);
        // Each token's results lie far apart, so the processor would not fetch the next line.
        prefetch(out, 64);
        vec result = op->accumulate ? square[t] + load_until(type, out, 0, count) : square[t];
        store_until(type, out, 0, count, result);
    }
}

static void project_strip(const void *argument, int64_t item) {
    // The compiler knows that no store changes a copy, and so takes its tests out of the loops.
    const struct project copy = *(const struct project *)argument, *op = &copy;
    int64_t outputs = num_outputs(op), strips = divide_up(outputs, LANES);
    int64_t first = item % strips * LANES, count = least(LANES, outputs - first);
    struct span span = span_of(op, item / strips);
    int64_t first_token = span.first_tile * TILE_TOKENS;
    bool is_gated = op->gating.activation;
    strip_sums sums, ups;
    multiply_strip(op, span, first, count, first + (is_gated ? outputs : LANES), sums);
    if (is_gated) multiply_strip(op, span, outputs + first, count, first + LANES, ups);
    vec bias = {0}, up_bias = {0};
    if (op->bias) bias = load_until(op->type, op->bias, first, first + count);
    if (op->bias && is_gated)
        up_bias = load_until(op->type, op->bias, outputs + first, 2 * outputs);
    for (int64_t token = 0; token < span.tokens; token += LANES) {
        vec square[LANES], up[LANES];
        by_row(sums, token, op->bias ? &bias : NULL, square);
        if (is_gated) by_row(ups, token, op->bias ? &up_bias : NULL, up);
        if (op->gating.activation == SILU)
            UNROLLED for (int r = 0; r < LANES; r++)
                square[r] = times_sigmoid(square[r], square[r]) * up[r];
        else if (is_gated)
            for (int r = 0; r < LANES; r++) square[r] = gated(&op->gating, square[r], up[r]);
        transpose(square);
        int64_t tokens = span.tokens - token;
        if (op->out_type == BFLOAT16 && count == LANES)
            write_square(op, BFLOAT16, first_token + token, tokens, first, LANES, square);
        else
            write_square(op, op->out_type, first_token + token, tokens, first, count, square);
    }
}

struct stages many_token_stages(const struct project *op) {
    return (struct stages){
        {transpose_inputs, divide_up(op->tokens, LANES)},
        {project_strip, num_spans(op) * divide_up(num_outputs(op), LANES)},
    };
}
