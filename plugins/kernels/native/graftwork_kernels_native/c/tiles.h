// The product at the heart of projections and attention, for many tokens at once.
//
// Tokens lie across the lanes, and the other operand is read a number at a time. So weights, keys
// and values are used in the layout that they have, and no sum runs across a vector.
#pragma once

#include "vectors.h"

enum { TILE_ROWS = LANES == 16 ? 8 : 4, TILE_TOKENS = 2 * LANES };

typedef vec token_tile[2];
typedef float __attribute__((aligned(2))) any_float;

// Number `k` of row `r` is `data[r * row_stride + k * step]`.
struct factors {
    const any_float *data;
    int64_t row_stride, step;
};

// Memory to be fetched meanwhile: so many bytes for each `k`.
struct ahead {
    const void *data;
    int64_t bytes;
};

// `sums[r] = kept * sums[r] + factors[r][k] * tokens[k]` for TILE_ROWS rows, in the first `vectors`
// of each tile. Without `kept`, the sums start at zero.
INLINE void add_products(
    int vectors, bool paired, token_tile *sums, const vec *kept, struct factors factors,
    const token_tile *tokens, int64_t depth, struct ahead ahead
) {
    vec held[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++)
        UNROLLED for (int v = 0; v < vectors; v++)
            held[r][v] = kept ? kept[v] * sums[r][v] : (vec){0};
    for (int64_t k = 0; k < depth; k++) {
        if (ahead.bytes) prefetch(ahead.data, k * ahead.bytes);
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            vec factor = splat(factors.data[r * factors.row_stride + k * factors.step]);
            UNROLLED for (int v = 0; v < vectors; v++)
                held[r][v] = add_product(paired, held[r][v], tokens[k][v], factor);
        }
    }
    UNROLLED for (int r = 0; r < TILE_ROWS; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = held[r][v];
}
