// Projects many tokens. Packed weights are unpacked a strip at a time, and stay in the cache.
#include "project.h"
#include "tiles.h"

enum { TILES_AT_ONCE = 8, DEPTH_AT_ONCE = 1024 };

// By tile of tokens, then by row.
typedef token_tile strip_sums[TILES_AT_ONCE][LANES];

INLINE bool is_paired(const struct project *op) { return HAS_PAIRS && op->type == BFLOAT16; }

// How many inputs a lane holds.
INLINE int64_t per_lane(const struct project *op) { return is_paired(op) ? 2 : 1; }

INLINE token_tile *input_tile(const struct project *op, int64_t tile) {
    return (token_tile *)op->scratch + tile * (padded_inputs(op) / per_lane(op));
}

static void transpose_inputs(const void *argument, int64_t item) {
    const struct project *op = argument;
    int64_t count = least(LANES, op->tokens - item * LANES), step = LANES * per_lane(op);
    struct normed rows[LANES];
    for (int64_t t = 0; t < count; t++) rows[t] = input_of(op, item * LANES + t);
    token_tile *out = input_tile(op, item / 2);
    for (int64_t at = 0; at < padded_inputs(op); at += step, out += LANES) {
        vec square[LANES];
        for (int64_t t = 0; t < LANES; t++) {
            vec x = t < count ? load_normed(&rows[t], at) : (vec){0};
            square[t] = t < count && is_paired(op) ? to_pairs(x, load_normed(&rows[t], at + LANES)) : x;
        }
        transpose(square);
        UNROLLED for (int k = 0; k < LANES; k++) out[k][item % 2] = square[k];
    }
}

static __attribute__((noinline)) void multiply_tile(
    bool is_half, bool paired, token_tile *sums, const void *rows, int64_t row_stride,
    const token_tile *tokens, int64_t depth, struct ahead ahead
) {
    struct factors factors = {rows, row_stride, 1};
    if (!ahead.bytes) __builtin_unreachable();
    if (HAS_PAIRS && paired && is_half)
        add_products(1, true, sums, factors, tokens, depth, ahead);
    else if (HAS_PAIRS && paired)
        add_products(2, true, sums, factors, tokens, depth, ahead);
    else if (is_half)
        add_products(1, false, sums, factors, tokens, depth, ahead);
    else
        add_products(2, false, sums, factors, tokens, depth, ahead);
}

// A run of tokens that begins a tile.
struct span {
    int64_t first_tile, tokens;
};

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
    memset(sums, 0, tiles * sizeof *sums);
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
                    is_half, is_paired(op), &sums[tile][r], rows + r * row_stride, row_stride,
                    tokens, depth, ahead
                );
            }
        }
    }
}

INLINE void by_token(strip_sums sums, int64_t token, vec square[LANES]) {
    UNROLLED for (int r = 0; r < LANES; r++)
        square[r] = sums[token / TILE_TOKENS][r][token / LANES % 2];
    transpose(square);
}

static void project_strip(const void *argument, int64_t item) {
    // The compiler knows that no store changes a copy, and so takes its tests out of the loops.
    const struct project copy = *(const struct project *)argument, *op = &copy;
    int64_t outputs = num_outputs(op), strips = divide_up(outputs, LANES);
    int64_t first = item % strips * LANES, count = least(LANES, outputs - first);
    int64_t first_tile = item / strips * TILES_AT_ONCE, first_token = first_tile * TILE_TOKENS;
    struct span span = {first_tile, least(TILES_AT_ONCE * TILE_TOKENS, op->tokens - first_token)};
    bool is_gated = op->gating.activation;
    strip_sums sums, ups;
    multiply_strip(op, span, first, count, first + (is_gated ? outputs : LANES), sums);
    if (is_gated) multiply_strip(op, span, outputs + first, count, first + LANES, ups);
    for (int64_t token = 0; token < span.tokens; token += LANES) {
        vec sum[LANES], up[LANES];
        by_token(sums, token, sum);
        if (is_gated) by_token(ups, token, up);
        const vec *factor = is_gated ? up : sum;
        for (int64_t t = 0; t < least(LANES, span.tokens - token); t++) {
            int64_t row = first_token + token + t;
            // Each token's results lie far apart, so the processor would not fetch the next line.
            prefetch(op->out, (row * outputs + first) * size_of(op->out_type) + 64);
            finish(op, op->bias, row, first, count, sum[t], factor[t]);
        }
    }
}

struct stages many_token_stages(const struct project *op) {
    int64_t spans = divide_up(op->tokens, TILES_AT_ONCE * TILE_TOKENS);
    return (struct stages){
        {transpose_inputs, divide_up(op->tokens, LANES)},
        {project_strip, spans * divide_up(num_outputs(op), LANES)},
    };
}
