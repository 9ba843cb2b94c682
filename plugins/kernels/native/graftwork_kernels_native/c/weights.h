// Reads a matrix's rows as floats, whatever their layout.
#pragma once

#include "vectors.h"

INLINE bool is_packed(int64_t type) { return type >= INT8; }

INLINE int64_t bytes_of(int64_t type, int64_t weights) {
    return type >= INT4 ? weights >> 1 : type >= INT8 ? weights : weights * size_of(type);
}

INLINE const char *row_of(const struct matrix *matrix, int64_t row) {
    return (const char *)matrix->data + bytes_of(matrix->type, row * matrix->inputs);
}

// What the codes from `index` on stand for, before their scale.
INLINE vec load_codes(int64_t type, const char *row, int64_t index, const float *table) {
    const char *codes = row + bytes_of(type, index);
    if (type == INT8) return __builtin_convertvector(widen_bytes(codes), vec);
    if (type == E4M3) {
        ivec bytes = widen_bytes(codes), size = bytes & 127;
        vec tiny = __builtin_convertvector(size, vec) * 0x1p-9f;
        vec value = choose(size < 8, tiny, (vec)((size << 20) + (120 << 23)));
        return (vec)((ivec)value | (bytes & INT32_MIN));
    }
    if (type == INT4 && LANES < 16)
        return __builtin_convertvector((ivec)(widen_nibbles(codes) & 15) - 8, vec);
    return look_up(table, widen_nibbles(codes));
}

// The scales or offsets from `first` on, of a matrix that has `total`. It writes whole vectors.
INLINE void load_groups(
    const struct matrix *matrix, const void *source, int64_t first, int64_t count, int64_t total,
    float *out
) {
    for (int64_t index = 0; index < count; index += LANES) {
        if (source) prefetch(source, (first + index) * size_of(matrix->scale_type) + 1024);
        vec part = source ? load_until(matrix->scale_type, source, first + index, total) : (vec){0};
        store(FLOAT32, out, index, part);
    }
}

// Inputs `start` to `end` of a row, as floats or pairs, with zeros up to a multiple of 32.
// `start` is such a multiple too.
void unpack_row(
    const struct matrix *matrix, int64_t row, int64_t start, int64_t end, bool paired, vec *out
);
