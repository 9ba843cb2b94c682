#include "weights.h"

#include "stages.h"

enum { UNPACKED_AT_ONCE = 1024 };

INLINE void put(bool paired, vec *out, int64_t offset, vec first, vec second) {
    if (paired) {
        out[offset / (2 * LANES)] = to_pairs(first, second);
    } else {
        out[offset / LANES] = first;
        out[offset / LANES + 1] = second;
    }
}

INLINE void unpack_codes(
    int64_t type, const struct matrix *matrix, int64_t row, int64_t start, int64_t end,
    bool paired, vec *out
) {
    int64_t size = matrix->group, groups = matrix->inputs / size, total = matrix->rows * groups;
    int64_t first = start / size, count = divide_up(end, size) - first;
    float scales[count + LANES], offsets[count + LANES];
    load_groups(matrix, matrix->scales, row * groups + first, count, total, scales);
    const char *codes = row_of(matrix, row) + bytes_of(type, start);
    const float *table = matrix->table;
    if (size == 32 && !matrix->offsets) {
        for (uint64_t at = 0; at < (uint64_t)(end - start); at += 2 * LANES) {
            vec low = load_codes(type, codes, at, table) * scales[at / 32];
            put(paired, out, at, low, load_codes(type, codes, at + LANES, table) * scales[at / 32]);
        }
        return;
    }
    load_groups(matrix, matrix->offsets, row * groups + first, count, total, offsets);
    int64_t group = 0, boundary = (first + 1) * size - start;
    for (int64_t at = 0; at < end - start; at += 2 * LANES) {
        vec halves[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            if (at + half * LANES == boundary) group++, boundary += size;
            vec values = load_codes(type, codes, at + half * LANES, table);
            halves[half] = values * scales[group] + offsets[group];
        }
        put(paired, out, at, halves[0], halves[1]);
    }
}

INLINE void unpack_as(
    const struct matrix *matrix, int64_t row, int64_t start, int64_t end, bool paired, vec *out
) {
    switch (matrix->type) {
    case INT8: unpack_codes(INT8, matrix, row, start, end, paired, out); return;
    case E4M3: unpack_codes(E4M3, matrix, row, start, end, paired, out); return;
    case INT4: unpack_codes(INT4, matrix, row, start, end, paired, out); return;
    case TABLE: unpack_codes(TABLE, matrix, row, start, end, paired, out); return;
    }
    const char *plain = row_of(matrix, row);
    for (int64_t at = start; at < divide_up(end, 32) * 32; at += 2 * LANES) {
        vec first = load_until(matrix->type, plain, at, end);
        put(paired, out, at - start, first, load_until(matrix->type, plain, at + LANES, end));
    }
}

void unpack_row(
    const struct matrix *matrix, int64_t row, int64_t start, int64_t end, bool paired, vec *out
) {
    if (HAS_PAIRS && paired)
        unpack_as(matrix, row, start, end, true, out);
    else
        unpack_as(matrix, row, start, end, false, out);
}

static void unpack_one(const void *argument, int64_t row) {
    const struct unpack *op = argument;
    int64_t inputs = op->weight.inputs;
    vec part[UNPACKED_AT_ONCE / LANES];
    for (int64_t start = 0; start < inputs; start += UNPACKED_AT_ONCE) {
        int64_t end = least(start + UNPACKED_AT_ONCE, inputs);
        unpack_row(&op->weight, row, start, end, false, part);
        for (int64_t at = start; at < end; at += LANES)
            store(op->type, op->out, row * inputs + at, part[(at - start) / LANES]);
    }
}

struct stages unpack_stages(const struct unpack *op) {
    return (struct stages){.first = {unpack_one, op->weight.rows}};
}
