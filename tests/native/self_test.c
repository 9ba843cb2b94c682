// Checks the kernels against plain loops in double, on machines that have no Python.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ops.h"

static int checked, wrong;

static void expect(const char *what, int type, double actual, double expected) {
    double tolerance = type == FLOAT32 ? 2e-4 : 4e-2;
    checked++;
    if (fabs(actual - expected) <= tolerance * (1 + fabs(expected))) return;
    if (wrong++ < 10) printf("%s in type %d: %g, not %g\n", what, type, actual, expected);
}

static void on_threads(void (*work)(void *), void *argument, unsigned count, unsigned flags) {
    pthread_t threads[count];
    for (unsigned i = 0; i < count; i++) pthread_create(&threads[i], 0, (void *)work, argument);
    for (unsigned i = 0; i < count; i++) pthread_join(threads[i], 0);
}

static void run(const void *op) { graftwork_run(&op, 1, on_threads, 3); }

static double get(int type, const void *data, long index) {
    if (type == FLOAT32) return ((const float *)data)[index];
    uint32_t bits = ((const uint16_t *)data)[index];
    if (type == FLOAT16) return ldexp((bits & 1023) + 1024, (int)(bits >> 10) - 25);
    float value;
    bits <<= 16;
    return memcpy(&value, &bits, 4), value;
}

static void *noise(int type, long count, double size) {
    char *data = malloc(count * (type == FLOAT32 ? 4 : 2));
    for (long i = 0; i < count; i++) {
        float value = size * (2 * drand48() - 1);
        if (type == FLOAT32) memcpy(data + 4 * i, &value, 4);
        if (type == BFLOAT16) memcpy(data + 2 * i, (char *)&value + 2, 2);
        if (type == FLOAT16) ((uint16_t *)data)[i] = (ilogb(size) + 14) << 10 | lrand48() % 1024;
    }
    return data;
}

static double weight(const struct matrix *m, long row, long column) {
    long index = row * m->inputs + column;
    if (m->type < INT8) return get(m->type, m->data, index);
    int code = ((const uint8_t *)m->data)[m->type < INT4 ? index : index / 2];
    int exponent = code >> 3 & 15, fraction = code & 7;
    double e4m3 = exponent ? ldexp(8 + fraction, exponent - 10) : ldexp(fraction, -9);
    double value = m->type == INT8 ? (int8_t)code : code & 128 ? -e4m3 : e4m3;
    if (m->type >= INT4) value = m->table[code >> index % 2 * 4 & 15];
    double offset = m->offsets ? get(m->scale_type, m->offsets, index / m->group) : 0;
    return value * get(m->scale_type, m->scales, index / m->group) + offset;
}

static double norm_scale(int type, const void *x, long first, long width, double eps) {
    double squares = 0;
    for (long i = 0; i < width; i++) squares += pow(get(type, x, first + i), 2);
    return 1 / sqrt(squares / width + eps);
}

static void check_project(int type, int layout, int group, long tokens, int activation) {
    long inputs = layout < INT8 ? 75 : 96, outputs = 21, rows = activation ? 42 : 21;
    float table[16];
    for (int i = 0; i < 16; i++) table[i] = layout == INT4 ? i - 8 : 9 * sin(i);
    struct matrix m = {layout, rows, inputs, noise(type, rows * inputs, 0.2), group, FLOAT16};
    if (layout >= INT8) {
        for (long i = 0; i < rows * inputs; i++) ((uint8_t *)m.data)[i] = lrand48() % 255 ^ 128;
        for (long i = 0; i < rows * inputs; i++) ((uint8_t *)m.data)[i] &= layout == E4M3 ? 254 : 255;
        m.scales = noise(FLOAT16, rows * inputs / group, layout < INT4 ? 0.002 : 0.03);
        m.offsets = group == 16 ? noise(FLOAT16, rows * inputs / group, 0.03) : NULL;
        m.table = table;
    }
    struct project op = {
        PROJECT, type, tokens, noise(type, tokens * inputs, 1), inputs, noise(type, inputs, 1), 0.1,
        m, noise(type, rows, 1), {activation}, 1, type, noise(type, tokens * outputs, 1),
        aligned_alloc(64, 64 * 96 * 4),
    };
    double expected[tokens * outputs];
    for (long t = 0; t < tokens; t++) {
        double sums[rows], scale = norm_scale(type, op.x, t * inputs, inputs, op.eps);
        for (long r = 0; r < rows; r++) {
            sums[r] = get(type, op.bias, r);
            for (long k = 0; k < inputs; k++)
                sums[r] += weight(&m, r, k) * get(type, op.x, t * inputs + k) * scale * get(type, op.norm, k);
        }
        for (long r = 0; r < outputs; r++) {
            double g = sums[r];
            if (activation == SILU) g = g / (1 + exp(-g)) * sums[outputs + r];
            if (activation == GELU) g = g * (1 + erf(g / sqrt(2))) / 2 * sums[outputs + r];
            expected[t * outputs + r] = g + get(type, op.out, t * outputs + r);
        }
    }
    run(&op);
    for (long i = 0; i < tokens * outputs; i++) expect("project", type, get(type, op.out, i), expected[i]);
}

enum { HEADS_ = 6, KV_HEADS = 2, WIDTH = 22, LENGTH = 45, PAGE = 4, ROTATED = 7 };

// A prompt goes through rotary into the pool and is attended to, and then its last token again.
static void check_attention(int type) {
    int32_t pages[12], positions[LENGTH], slots[LENGTH];
    for (int i = 0; i < 12; i++) pages[i] = i * 5 % 12;
    for (int t = 0; t < LENGTH; t++) positions[t] = t, slots[t] = pages[t / PAGE] * PAGE + t % PAGE;
    long all = HEADS_ + 2 * KV_HEADS, pool = 12 * PAGE * KV_HEADS * WIDTH, size = LENGTH * HEADS_ * WIDTH;
    struct heads heads = {
        HEADS, type, LENGTH, HEADS_, KV_HEADS, WIDTH, noise(type, LENGTH * all * WIDTH, 1), NULL, NULL,
        0, 0, noise(FLOAT32, LENGTH * 2 * ROTATED, 1), 2 * ROTATED, positions, slots,
        noise(type, size, 1), noise(type, pool, 1), noise(type, pool, 1),
    };
    run(&heads);
    static double x[LENGTH][HEADS_ + 2 * KV_HEADS][WIDTH];
    for (long t = 0; t < LENGTH; t++)
        for (long h = 0; h < all; h++) {
            for (long d = 0; d < WIDTH; d++) x[t][h][d] = get(type, heads.qkv, (t * all + h) * WIDTH + d);
            for (long d = 0; d < ROTATED && h < HEADS_ + KV_HEADS; d++) {
                const float *angles = heads.table + t * 2 * ROTATED + d;
                double a = x[t][h][d], b = x[t][h][d + ROTATED];
                x[t][h][d] = a * angles[0] - b * angles[ROTATED];
                x[t][h][d + ROTATED] = b * angles[0] + a * angles[ROTATED];
            }
        }
    struct member members[LENGTH + 1];
    for (int t = 0; t < LENGTH - 1; t++) members[t] = (struct member){t, t, -1};
    for (int part = 0; part < 2; part++)
        members[LENGTH - 1 + part] = (struct member){LENGTH - 1, LENGTH - 1, part};
    struct job jobs[] = {{0, 0, LENGTH - 1, 0, LENGTH - 1}, {0, 0, 19, LENGTH - 1, 1}, {0, 19, LENGTH, LENGTH, 1}};
    struct merge merge = {LENGTH - 1, 0, 2};
    struct plan plan = {1, 2, 1, jobs, jobs + 1, members, &merge, malloc(2 * HEADS_ * (WIDTH + 2) * 4)};
    struct attend op = {
        ATTEND, type, HEADS_, KV_HEADS, WIDTH, WIDTH, 0, 1.5, 4, heads.queries, heads.keys, heads.values,
        noise(type, HEADS_, 1), pages, 12, PAGE, &plan, noise(type, size, 1),
    };
    run(&op);
    for (long t = 0; t < LENGTH; t++)
        for (long h = 0; h < HEADS_; h++) {
            double total = exp(get(type, op.sinks, h)), sums[WIDTH] = {0};
            for (long key = 0, kv = HEADS_ + h / 3; key <= t; key++) {
                double score = 0;
                for (long d = 0; d < WIDTH; d++) score += x[t][h][d] * x[key][kv][d];
                double share = exp(op.softcap * tanh(score * op.scale / op.softcap));
                total += share;
                for (long d = 0; d < WIDTH; d++) sums[d] += share * x[key][kv + KV_HEADS][d];
            }
            for (long d = 0; d < WIDTH; d++)
                expect("attend", type, get(type, op.out, (t * HEADS_ + h) * WIDTH + d), sums[d] / total);
        }
}

static void check_sampling(void) {
    enum { DRAWS = 4000, VOCAB = 301 };
    static float logits[DRAWS][VOCAB], weights[DRAWS][VOCAB];
    static int32_t rows[DRAWS], positions[DRAWS], out[DRAWS];
    for (int i = 0; i < DRAWS; i++) logits[i][300] = 1 + log(3), logits[i][7] = 1, positions[i] = i;
    struct sample op = {
        SAMPLE, DRAWS, VOCAB, logits[0], rows, positions, &(float){1}, &(int32_t){2}, &(float){1},
        &(float){0}, &(int64_t){5}, weights[0], out,
    };
    run(&op);
    int counts[VOCAB] = {0};
    for (int i = 0; i < DRAWS; i++) counts[out[i]]++;
    expect("top-k", FLOAT32, counts[300] + counts[7], DRAWS);
    expect("draws", BFLOAT16, counts[300], 0.75 * DRAWS);
}

int main(void) {
    for (int type = FLOAT32; type <= BFLOAT16; type++) {
        for (long tokens = 1; tokens < 50; tokens += tokens < 5 ? 1 : 14)
            for (int activation = NO_GATE; activation <= GELU; activation++) {
                check_project(type, type, 0, tokens, activation);
                for (int layout = INT8; layout <= TABLE; layout++)
                    for (int group = 16; group <= 32; group += 16)
                        check_project(type, layout, group, tokens, activation);
            }
        check_attention(type);
    }
    check_sampling();
    printf("%d of %d values are wrong\n", wrong, checked);
    return wrong != 0;
}
