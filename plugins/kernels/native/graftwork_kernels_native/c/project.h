// What the two ways to project have in common. Both take the rows in strips of LANES.
#pragma once

#include "formulas.h"
#include "stages.h"
#include "weights.h"

enum { FEW_TOKENS = 4 };

struct stages few_token_stages(const struct project *op);
struct stages many_token_stages(const struct project *op);

INLINE int64_t num_outputs(const struct project *op) {
    return op->gating.activation ? op->weight.rows / 2 : op->weight.rows;
}

INLINE int64_t padded_inputs(const struct project *op) {
    return divide_up(op->weight.inputs, 32) * 32;
}

INLINE struct normed input_of(const struct project *op, int64_t token) {
    const void *x = element(op->type, op->x, token * op->x_stride);
    return normed(op->type, x, op->weight.inputs, op->norm, op->eps);
}
