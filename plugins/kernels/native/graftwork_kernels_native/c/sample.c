// Draws by inverting the cumulative distribution, in the order of the vocabulary.
// One thread takes a whole row in a fixed order, so no batch or thread count can move a draw.
#include "formulas.h"
#include "stages.h"

// Sums are taken in float over this many tokens, and in double beyond.
enum { BLOCK = 256 };

INLINE vec load_logits(const float *logits, int64_t at, int64_t vocab) {
    if (at + LANES <= vocab) return load(FLOAT32, logits, at);
    vec some = load_until(FLOAT32, logits, at, vocab);
    return choose(lane_numbers() < (int32_t)(vocab - at), some, splat(-INFINITY));
}

// The lowest id among equals.
static int32_t likeliest(const float *logits, int64_t vocab) {
    float top = -INFINITY;
    int64_t best = 0;
    for (int64_t start = 0; start < vocab; start += BLOCK) {
        vec tops = splat(-INFINITY);
        for (int64_t at = start; at < least(start + BLOCK, vocab); at += LANES)
            tops = larger(load_logits(logits, at, vocab), tops);
        float own = largest_of(tops);
        if (own > top) top = own, best = start;
    }
    for (int64_t id = best; id < least(best + BLOCK, vocab); id++)
        if (logits[id] == top) return id;
    return 0;
}

// The SplitMix64 sequence, which can be entered at any step.
static uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

static double uniform(uint64_t seed, uint64_t position) {
    return (mix(mix(seed) + (position + 1) * 0x9E3779B97F4A7C15) >> 11) * 0x1p-53;
}

struct row {
    const float *logits, *weights;
    int64_t vocab;
};

struct tally {
    double weight;
    int64_t count;
};

// Of the tokens from `start` to `end` whose logits are `floor` or more.
static struct tally tally(struct row row, int64_t start, int64_t end, float floor) {
    struct tally sum = {0};
    for (; start < end; start += BLOCK) {
        vec weights = {0}, counts = {0};
        for (int64_t at = start; at < least(start + BLOCK, end); at += LANES) {
            ivec is_in = load_logits(row.logits, at, end) >= floor;
            weights += choose(is_in, load_until(FLOAT32, row.weights, at, end), (vec){0});
            counts += choose(is_in, splat(1), (vec){0});
        }
        sum.weight += sum_of(weights), sum.count += (int64_t)sum_of(counts);
    }
    return sum;
}

// Floats in the order of these integers.
static float from_rank(int64_t rank) {
    uint32_t bits = rank < 0 ? (uint32_t)-rank | 1u << 31 : (uint32_t)rank;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// The highest floor that keeps `count` tokens or `weight`, by bisection.
static float find_floor(struct row row, int64_t count, double weight) {
    int64_t enough = -0x7f800000, too_high = 0x7f800000, kept = row.vocab + LANES, above = 0;
    while (too_high - enough > 1 && kept - above > 1) {
        int64_t middle = enough + (too_high - enough) / 2;
        struct tally sum = tally(row, 0, row.vocab, from_rank(middle));
        if (sum.count >= count || sum.weight >= weight)
            enough = middle, kept = sum.count;
        else
            too_high = middle, above = sum.count;
    }
    return from_rank(enough);
}

static int32_t draw(struct row row, float floor, double fraction) {
    double left = fraction * tally(row, 0, row.vocab, floor).weight, left_in_block = 0;
    int64_t block = 0;
    for (int64_t start = 0; start < row.vocab && left >= 0; start += BLOCK) {
        double weight = tally(row, start, least(start + BLOCK, row.vocab), floor).weight;
        if (weight > 0) block = start, left_in_block = left, left -= weight;
    }
    int32_t drawn = 0;
    for (int64_t id = block; id < least(block + BLOCK, row.vocab) && left_in_block >= 0; id++)
        if (row.logits[id] >= floor && row.weights[id] > 0)
            drawn = id, left_in_block -= row.weights[id];
    return drawn;
}

// Relative to the likeliest token. Those below `lowest` become zero, and NaN too.
static void weigh(struct row row, float *weights, float top, float temperature, float lowest) {
    for (int64_t at = 0; at < row.vocab; at += LANES) {
        vec weight = exponential((load_logits(row.logits, at, row.vocab) - top) / temperature);
        store_until(FLOAT32, weights, at, row.vocab, choose(weight >= lowest, weight, (vec){0}));
    }
}

static void sample_row(const void *argument, int64_t index) {
    const struct sample *op = argument;
    int64_t vocab = op->vocab, own = op->rows[index];
    const float *logits = op->logits + index * vocab;
    op->out[index] = likeliest(logits, vocab);
    float top = logits[op->out[index]], temperature = op->temperature[own], floor = -INFINITY;
    if (!op->weights || temperature == 0 || !isfinite(top)) return;
    float *weights = op->weights + index * vocab;
    struct row row = {logits, weights, vocab};
    if (op->top_k[own] < vocab || op->top_p[own] < 1) {
        weigh(row, weights, top, temperature, 0);
        double share = op->top_p[own] < 1 ? op->top_p[own] : INFINITY;
        floor = find_floor(row, op->top_k[own], share * tally(row, 0, vocab, floor).weight);
    }
    if (floor == -INFINITY || op->min_p[own] > 0)
        weigh(row, weights, top, temperature, op->min_p[own]);
    op->out[index] = draw(row, floor, uniform(op->seed[own], op->positions[index]));
}

struct stages sample_stages(const struct sample *op) {
    return (struct stages){.first = {sample_row, op->requests, .uneven = true}};
}
