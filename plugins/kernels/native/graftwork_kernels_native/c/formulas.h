// Functions of single numbers, and of a row.
#pragma once

#include "vectors.h"

// Adding it leaves the nearest integer in the lowest bits, biased as a float's exponent is.
#define TO_EXPONENT (0x1.8p23f + 127)

// For `x` up to 88. It is zero below -88.
INLINE vec exponential(vec x) {
    vec bounded = larger(splat(-88), x);
    vec shifted = bounded * 1.44269504f + TO_EXPONENT, whole = shifted - TO_EXPONENT;
    vec rest = bounded - whole * 0x1.62e4p-1f - whole * 0x1.7f7d1cp-20f;
    vec series = splat(1.f / 720);
    series = series * rest + 1.f / 120;
    series = series * rest + 1.f / 24;
    series = series * rest + 1.f / 6;
    series = series * rest + 0.5f;
    series = series * rest + 1;
    series = series * rest + 1;
    return series * (vec)((uvec)shifted << 23);
}

// Within 0.0002 of it, for what is then rounded to bfloat16.
INLINE vec rough_exponential(vec x) {
    vec power = larger(splat(-127), x * 1.44269504f), shifted = power + TO_EXPONENT;
    vec rest = power - (shifted - TO_EXPONENT);
    vec series = ((0.05500893f * rest + 0.24221096f) * rest + 0.69328293f) * rest + 1;
    return series * (vec)((uvec)shifted << 23);
}

INLINE vec times_sigmoid(vec x, vec argument) {
    return x / (1 + exponential(-larger(splat(-88), argument)));
}

INLINE vec hyperbolic_tangent(vec x) {
    vec square = x * x, near_zero = x + x * square * (square * (2.f / 15) - 1.f / 3);
    return choose(square < 0.01f, near_zero, times_sigmoid(splat(2), 2 * x) - 1);
}

// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
INLINE vec normal_share(vec x) {
    vec z = larger(-x, x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    vec series = splat(1.061405429f);
    series = series * t - 1.453152027f;
    series = series * t + 1.421413741f;
    series = series * t - 0.284496736f;
    series = series * t + 0.254829592f;
    vec tail = 0.5f * series * t * exponential(-z * z);
    return choose(x < 0, tail, 1 - tail);
}

static inline vec gated(const struct gating *gating, vec gate, vec up) {
    switch (gating->activation) {
    case SILU: return times_sigmoid(gate, gate) * up;
    case GELU: return gate * normal_share(gate) * up;
    case GELU_TANH:
        return times_sigmoid(gate, 1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
    default: {
        vec limit = splat(gating->limit);
        gate = -larger(-limit, -gate);
        up = larger(-limit, -larger(-limit, -up));
        return times_sigmoid(gate, (float)gating->alpha * gate) * (up + 1);
    }
    }
}

// A row as an RMS norm leaves it, or as it is if there is no `weight`.
struct normed {
    int64_t type, width;
    const void *x, *weight;
    float scale;
};

INLINE struct normed normed(
    int64_t type, const void *x, int64_t width, const void *weight, float eps
) {
    vec squares = {0};
    for (int64_t index = 0; weight && index < width; index += LANES) {
        vec part = load_until(type, x, index, width);
        squares += part * part;
    }
    float scale = weight ? 1 / sqrtf(sum_of(squares) / width + eps) : 1;
    return (struct normed){type, width, x, weight, scale};
}

INLINE vec load_normed(const struct normed *row, int64_t index) {
    vec x = load_until(row->type, row->x, index, row->width);
    if (!row->weight) return x;
    return x * row->scale * load_until(row->type, row->weight, index, row->width);
}

static inline void store_normed(int64_t type, void *out, struct normed row) {
    for (int64_t index = 0; index < row.width; index += LANES)
        store_until(type, out, index, row.width, load_normed(&row, index));
}
