// Runs a list of ops on a team of threads.
//
// Each thread has a share of each stage's items, and helps with the others' shares after its own.
// A stage ends when its items are done, whoever did them. So a thread that starts late or loses
// its core holds the others up only for the item that it has taken.
#include <sched.h>
#include <stdatomic.h>

#include "stages.h"
#include "vectors.h"

enum { OPS_AT_ONCE = 512, SPINS_BEFORE_HELPING = 16, SPINS_BEFORE_YIELDING = 4000 };

// In a cache line of its own.
struct counter {
    _Alignas(128) _Atomic int64_t value;
};

struct task {
    struct stage stage;
    const void *op;
};

struct program {
    struct task tasks[2 * OPS_AT_ONCE];
    int64_t count, threads;
    // For each share, the number of a task in the high half, and the items taken in the low one.
    struct counter *taken;
    struct counter joined, done;
};

static struct stages stages_of(const void *op) {
    switch (*(const int64_t *)op) {
    case PROJECT: return project_stages(op);
    case UNPACK: return unpack_stages(op);
    case HEADS: return heads_stages(op);
    case ATTEND: return attend_stages(op);
    case SAMPLE: return sample_stages(op);
    default: return rowwise_stages(op);
    }
}

// The next of the `count` items in a share of task `number`, or -1.
static int64_t take(struct counter *taken, int64_t number, int64_t count) {
    int64_t first = number << 32, seen = atomic_load(&taken->value);
    while (most(seen, first) - first < count)
        if (atomic_compare_exchange_weak(&taken->value, &seen, most(seen, first) + 1))
            return most(seen, first) - first;
    return -1;
}

// Even shares are runs of items, which stream from memory best. Uneven ones are dealt out.
static void work_on(struct program *program, int64_t number, int64_t share) {
    const struct task *task = &program->tasks[number];
    int64_t items = task->stage.items, threads = program->threads, finished = 0, index;
    int64_t first = divide_up(items * share, threads), step = 1;
    int64_t count = divide_up(items * (share + 1), threads) - first;
    if (task->stage.uneven) first = share, step = threads, count = divide_up(items - share, threads);
    for (; (index = take(&program->taken[share], number, count)) >= 0; finished++)
        task->stage.work(task->op, first + index * step);
    if (finished) atomic_fetch_add(&program->done.value, finished);
}

static void follow(void *argument) {
    struct program *program = argument;
    int64_t own = atomic_fetch_add(&program->joined.value, 1), threads = program->threads, goal = 0;
    for (int64_t number = 0; number < program->count; number++) {
        goal += program->tasks[number].stage.items;
        work_on(program, number, own);
        for (int64_t spins = 0, helped = 1; atomic_load(&program->done.value) < goal; spins++) {
            if (spins >= SPINS_BEFORE_HELPING && helped < threads)
                work_on(program, number, (own + helped++) % threads);
            else if (spins >= SPINS_BEFORE_YIELDING)
                sched_yield();
            else
                relax();
        }
    }
}

static void add_task(struct program *program, const void *op, struct stage stage) {
    if (stage.items) program->tasks[program->count++] = (struct task){stage, op};
}

__attribute__((visibility("default"))) void graftwork_run(
    const void *const *ops, int64_t count, fork_threads fork, int64_t threads
) {
    struct program program;
    struct counter taken[threads];
    for (int64_t first = 0; first < count; first += OPS_AT_ONCE) {
        program.count = 0, program.joined.value = 0, program.done.value = 0;
        for (int64_t index = first; index < least(first + OPS_AT_ONCE, count); index++) {
            struct stages both = stages_of(ops[index]);
            add_task(&program, ops[index], both.first);
            add_task(&program, ops[index], both.second);
        }
        bool is_one_item = program.count == 1 && program.tasks[0].stage.items == 1;
        program.threads = fork && !is_one_item ? threads : 1;
        program.taken = memset(taken, 0, sizeof taken);
        if (program.threads > 1)
            fork(follow, &program, threads, 0);
        else
            follow(&program);
    }
}
