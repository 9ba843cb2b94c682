// Paged attention. An item is a lone job, or another job's queries for one KV head.
//
// A result in the making is a part: its top score, the sum of `exp(score - top)`, and then the
// values weighted likewise. Parts over different keys merge exactly.
#include "formulas.h"
#include "stages.h"
#include "tiles.h"

enum { TOP, TOTAL, WEIGHTED, KEYS_AT_ONCE = 64 };
// Finite, so that a query that has seen no key yet makes no NaN.
#define NO_SCORE -1e30f
#define NONE (struct ahead){0}

// The positions `start` to `end` of a request.
struct span {
    const int32_t *pages;
    int64_t start, end;
};

struct query {
    const struct member *member;
    int64_t head;
};

// Up to TILE_TOKENS queries that read one KV head. Each sees the positions `from` to `to`, and
// all of them see those from `all_from` to `all_to`.
struct tile {
    struct span span;
    int64_t kv_head, count, all_from, all_to;
    struct query queries[TILE_TOKENS];
    _Alignas(64) int32_t from[TILE_TOKENS], to[TILE_TOKENS];
};

INLINE int64_t part_size(const struct attend *op) { return WEIGHTED + op->out_dim; }

INLINE float *part_of(const struct attend *op, int64_t part, int64_t head) {
    return op->plan->parts + (part * op->heads + head) * part_size(op);
}

static void merge_parts(
    const struct attend *op, int64_t token, int64_t head, const float *parts, int64_t count
) {
    int64_t stride = op->heads * part_size(op), width = op->out_dim;
    float sink = op->sinks ? load_until(op->type, op->sinks, head, head + 1)[0] : NO_SCORE;
    float top = sink, shares[count];
    for (int64_t p = 0; p < count; p++)
        if (parts[p * stride + TOP] > top) top = parts[p * stride + TOP];
    float total = op->sinks ? expf(sink - top) : 0;
    for (int64_t p = 0; p < count; p++) {
        float own = parts[p * stride + TOP];
        shares[p] = own == top ? 1 : expf(own - top);
        total += shares[p] * parts[p * stride + TOTAL];
    }
    void *out = element(op->type, op->out, (token * op->heads + head) * width);
    for (int64_t at = 0; at < width; at += LANES) {
        vec sum = {0};
        for (int64_t p = 0; p < count; p++)
            sum += shares[p] * load_until(FLOAT32, parts + p * stride + WEIGHTED, at, width);
        store_until(op->type, out, at, width, sum * (1 / total));
    }
}

static void hand_in(const struct attend *op, struct query query, const float *part) {
    if (query.member->part < 0)
        merge_parts(op, query.member->token, query.head, part, 1);
    else
        memcpy(part_of(op, query.member->part, query.head), part, part_size(op) * sizeof *part);
}

// How many lanes a query or key takes.
INLINE int64_t depth_of(bool paired, const struct attend *op) { return op->head_dim >> paired; }

// Pairs are moved about as if they were floats.
INLINE int64_t lane_type(bool paired, const struct attend *op) {
    return paired ? FLOAT32 : op->type;
}

INLINE vec load_query(bool paired, const struct attend *op, struct query query, int64_t at) {
    int64_t first = (query.member->token * op->heads + query.head) * op->head_dim;
    const void *row = element(op->type, op->queries, first);
    return load_until(lane_type(paired, op), row, at, depth_of(paired, op));
}

// Where the keys from `start` on lie in the pool, in bytes. Past the end, the last one repeats.
static void locate(
    const struct attend *op, struct span span, int64_t start, int64_t count, int64_t *places
) {
    int64_t page = (uint32_t)start / (uint32_t)op->page_size, offset = start - page * op->page_size;
    int64_t slot_bytes = op->kv_heads * op->head_dim * size_of(op->type);
    for (int64_t key = 0; key < count; key++) {
        places[key] = (span.pages[page] * op->page_size + offset) * slot_bytes;
        if (start + key + 1 < span.end && ++offset == op->page_size) page++, offset = 0;
    }
}

// `count` rows, each into whole vectors. With `joins`, two rows make one of pairs.
// There are as many `places` again, which it fetches meanwhile.
INLINE void gather(
    int64_t type, bool joins, const char *pool, const int64_t *places, int64_t count,
    int64_t width, vec *out
) {
    for (int64_t key = 0; key < count; key += 1 + joins) {
        const char *row = pool + places[key], *next = pool + places[key + joins];
        for (int64_t line = 0; line < width * size_of(type); line += 64)
            for (int i = 0; i <= joins; i++) prefetch(pool, places[key + count + i] + line);
        int64_t at = 0;
        for (; at + LANES <= width; at += LANES)
            *out++ = joins ? join(load(type, row, at), load(type, next, at)) : load(type, row, at);
        if (at == width) continue;
        vec rest = load_until(type, row, at, width);
        *out++ = joins ? join(rest, load_until(type, next, at, width)) : rest;
    }
}

static void gather_keys(
    bool paired, const struct attend *op, int64_t kv_head, const int64_t *places, int64_t count,
    vec *out
) {
    const char *pool = element(op->type, op->keys, kv_head * op->head_dim);
    if (lane_type(paired, op) == FLOAT32)
        gather(FLOAT32, false, pool, places, count, depth_of(paired, op), out);
    else
        gather(BFLOAT16, false, pool, places, count, op->head_dim, out);
}

static void gather_values(
    bool paired, const struct attend *op, int64_t kv_head, const int64_t *places, int64_t count,
    vec *out
) {
    const char *pool = element(op->type, op->values, kv_head * op->head_dim);
    if (paired)
        gather(BFLOAT16, true, pool, places, count, op->out_dim, out);
    else if (op->type == BFLOAT16)
        gather(BFLOAT16, false, pool, places, count, op->out_dim, out);
    else
        gather(FLOAT32, false, pool, places, count, op->out_dim, out);
}

INLINE vec visible(const struct attend *op, vec scores, ivec positions, ivec from, ivec to) {
    float cap = op->softcap;
    scores *= (float)op->scale;
    if (cap) scores = cap * hyperbolic_tangent(scores * (1 / cap));
    return choose((positions >= from) & (positions < to), scores, splat(-INFINITY));
}

// Keys lie across the lanes. It takes all heads together, and so reads each page front to back.
INLINE void attend_alone(bool paired, const struct attend *op, const struct job *job) {
    int64_t depth = divide_up(depth_of(paired, op), LANES), width = divide_up(op->out_dim, LANES);
    int64_t heads = op->heads, sharing = heads / op->kv_heads, places[2 * LANES];
    const struct member *member = &op->plan->members[job->first_member];
    struct span span = {op->pages + job->row * op->pages_per_row, job->start, job->end};
    vec queries[heads][depth], keys[LANES][depth], values[LANES][width];
    vec weighted[heads][width], totals[heads], shares[heads];
    float tops[heads], kept[heads];
    memset(weighted, 0, sizeof weighted);
    for (int64_t head = 0; head < heads; head++) {
        for (int64_t v = 0; v < depth; v++)
            queries[head][v] = load_query(paired, op, (struct query){member, head}, v * LANES);
        tops[head] = NO_SCORE, totals[head] = (vec){0};
    }
    for (int64_t start = span.start; start < span.end; start += LANES) {
        locate(op, span, start, 2 * LANES, places);
        ivec positions = lane_numbers() + (int32_t)start, end = (ivec){0} + job->end;
        for (int64_t kv_head = 0, head = 0; head < heads; kv_head++) {
            gather_keys(paired, op, kv_head, places, LANES, keys[0]);
            for (; head < (kv_head + 1) * sharing; head++) {
                vec dots[LANES] = {0};
                for (int64_t v = 0; v < depth; v++)
                    UNROLLED for (int key = 0; key < LANES; key++)
                        dots[key] = add_product(paired, dots[key], queries[head][v], keys[key][v]);
                shares[head] = sum_each(dots);
            }
        }
        for (int64_t head = 0; head < heads; head++) {
            vec scores = visible(op, shares[head], positions, (ivec){0}, end);
            float top = largest_of(larger(scores, splat(tops[head])));
            kept[head] = exponential(splat(tops[head] - top))[0];
            tops[head] = top, shares[head] = exponential(scores - top);
            totals[head] = totals[head] * kept[head] + shares[head];
            if (paired) shares[head] = to_pairs(shares[head], (vec){0});
        }
        for (int64_t kv_head = 0, head = 0; head < heads; kv_head++) {
            gather_values(paired, op, kv_head, places, LANES, values[0]);
            for (; head < (kv_head + 1) * sharing; head++) {
                vec own[LANES];
                UNROLLED for (int key = 0; key < LANES >> paired; key++)
                    own[key] = splat(((const float *)&shares[head])[key]);
                for (int64_t v = 0; v < width; v++) {
                    vec sums[2] = {weighted[head][v] * kept[head], {0}};
                    UNROLLED for (int key = 0; key < LANES >> paired; key++)
                        sums[key % 2] = add_product(paired, sums[key % 2], own[key], values[key][v]);
                    weighted[head][v] = sums[0] + sums[1];
                }
            }
        }
    }
    float part[WEIGHTED + width * LANES];
    for (int64_t head = 0; head < heads; head++) {
        part[TOP] = tops[head], part[TOTAL] = sum_of(totals[head]);
        memcpy(part + WEIGHTED, weighted[head], sizeof weighted[head]);
        hand_in(op, (struct query){member, head}, part);
    }
}

// Turns the products with `count` keys from `start` on into weights, in vector `v` of each tile.
// It returns how much of the sums so far is kept.
INLINE vec weigh(
    bool paired, const struct attend *op, const struct tile *q, int v, int64_t start, int64_t count,
    token_tile *scores, vec *top, vec *total
) {
    float scale = op->scale;
    if (op->softcap || scale <= 0 || start < q->all_from || start + count > q->all_to) {
        ivec from = ((const ivec *)q->from)[v], to = ((const ivec *)q->to)[v];
        for (int32_t key = 0; key < count; key++)
            scores[key][v] =
                visible(op, scores[key][v], (ivec){0} + (int32_t)start + key, from, to);
        scale = 1;
    }
    vec largest[2] = {scores[0][v], scores[1][v]}, sum = {0};
    for (int64_t key = 2; key < count; key += 2)
        UNROLLED for (int i = 0; i < 2; i++) largest[i] = larger(scores[key + i][v], largest[i]);
    vec new_top = larger(larger(largest[0], largest[1]) * scale, *top);
    for (int64_t key = 0; key < count; key += 2) {
        vec two[2];
        UNROLLED for (int i = 0; i < 2; i++) {
            vec below = scores[key + i][v] * scale - new_top;
            two[i] = paired ? rough_exponential(below) : exponential(below);
        }
        sum += two[0] + two[1];
        if (paired)
            scores[key / 2][v] = join(two[0], two[1]);
        else
            scores[key][v] = two[0], scores[key + 1][v] = two[1];
    }
    vec kept = exponential(*top - new_top);
    *top = new_top, *total = *total * kept + sum;
    return kept;
}

// Queries lie across the lanes.
INLINE void attend_tile(int vectors, bool paired, const struct attend *op, const struct tile *q) {
    int64_t depth = divide_up(depth_of(paired, op), LANES), width = divide_up(op->out_dim, LANES);
    vec keys[KEYS_AT_ONCE][depth], values[KEYS_AT_ONCE][width], square[LANES];
    token_tile queries[depth * LANES], weighted[width * LANES], scores[KEYS_AT_ONCE];
    token_tile tops = {splat(NO_SCORE), splat(NO_SCORE)}, totals = {0};
    for (int64_t v = 0; v < vectors; v++) {
        for (int64_t at = 0; at < depth * LANES; at += LANES) {
            for (int64_t i = v * LANES; i < (v + 1) * LANES; i++)
                square[i % LANES] = i < q->count ? load_query(paired, op, q->queries[i], at) : (vec){0};
            transpose(square);
            UNROLLED for (int k = 0; k < LANES; k++) queries[at + k][v] = square[k];
        }
    }
    memset(weighted, 0, sizeof weighted);
    int64_t end = q->span.end, places[2 * KEYS_AT_ONCE];
    for (int64_t start = q->span.start; start < end; start += KEYS_AT_ONCE) {
        int64_t count = least(KEYS_AT_ONCE, divide_up(end - start, TILE_ROWS) * TILE_ROWS);
        locate(op, q->span, start, 2 * count, places);
        gather_keys(paired, op, q->kv_head, places, count, keys[0]);
        gather_values(paired, op, q->kv_head, places, count, values[0]);
        for (int64_t key = 0; key < count; key += TILE_ROWS) {
            struct factors rows = {(const any_float *)keys[key], depth * LANES, 1};
            add_products(
                vectors, paired, scores + key, NULL, rows, queries, depth_of(paired, op), NONE
            );
        }
        token_tile kept;
        UNROLLED for (int v = 0; v < vectors; v++)
            kept[v] = weigh(paired, op, q, v, start, count, scores, &tops[v], &totals[v]);
        for (int64_t at = 0; at < width * LANES; at += TILE_ROWS) {
            struct factors columns = {(const any_float *)values + at, 1, width * LANES};
            add_products(
                vectors, paired, weighted + at, kept, columns, scores, count >> paired, NONE
            );
        }
    }
    float parts[LANES][WEIGHTED + width * LANES];
    for (int64_t v = 0; v < vectors; v++) {
        for (int64_t at = 0; at < op->out_dim; at += LANES) {
            UNROLLED for (int k = 0; k < LANES; k++) square[k] = weighted[at + k][v];
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) store(FLOAT32, parts[i] + WEIGHTED, at, square[i]);
        }
        for (int64_t i = 0; i < least(LANES, q->count - v * LANES); i++) {
            parts[i][TOP] = tops[v][i], parts[i][TOTAL] = totals[v][i];
            hand_in(op, q->queries[v * LANES + i], parts[i]);
        }
    }
}

INLINE void attend_in_tiles(
    bool paired, const struct attend *op, const struct job *job, int64_t kv_head
) {
    int64_t sharing = op->heads / op->kv_heads, total = job->num_members * sharing;
    const struct member *members = op->plan->members + job->first_member;
    for (int64_t first = 0; first < total; first += TILE_TOKENS) {
        struct span span = {op->pages + job->row * op->pages_per_row, job->end, 0};
        struct tile q = {span, kv_head, least(TILE_TOKENS, total - first), 0, job->end};
        for (int64_t i = 0; i < q.count; i++) {
            const struct member *member = &members[(first + i) / sharing];
            q.queries[i] = (struct query){member, kv_head * sharing + (first + i) % sharing};
            q.from[i] = most(job->start, op->window ? member->position + 1 - op->window : 0);
            q.to[i] = least(job->end, member->position + 1);
            q.span.start = least(q.span.start, q.from[i]), q.span.end = most(q.span.end, q.to[i]);
            q.all_from = most(q.all_from, q.from[i]), q.all_to = least(q.all_to, q.to[i]);
        }
        if (q.count <= LANES)
            attend_tile(1, paired, op, &q);
        else
            attend_tile(2, paired, op, &q);
    }
}

INLINE void run_job_as(bool paired, const struct attend *op, int64_t item) {
    const struct plan *plan = op->plan;
    int64_t lone = item - plan->num_jobs * op->kv_heads;
    if (lone < 0)
        attend_in_tiles(paired, op, &plan->jobs[item / op->kv_heads], item % op->kv_heads);
    else
        attend_alone(paired, op, &plan->lone_jobs[lone]);
}

static void run_job(const void *argument, int64_t item) {
    const struct attend *op = argument;
    if (HAS_PAIRS && op->type == BFLOAT16 && op->head_dim % 2 == 0)
        run_job_as(true, op, item);
    else
        run_job_as(false, op, item);
}

static void run_merge(const void *argument, int64_t item) {
    const struct attend *op = argument;
    const struct merge *merge = &op->plan->merges[item];
    for (int64_t head = 0; head < op->heads; head++)
        merge_parts(op, merge->token, head, part_of(op, merge->first_part, head), merge->num_parts);
}

struct stages attend_stages(const struct attend *op) {
    return (struct stages){
        {run_job, op->plan->num_jobs * op->kv_heads + op->plan->num_lone_jobs, .uneven = true},
        {run_merge, op->plan->num_merges},
    };
}
