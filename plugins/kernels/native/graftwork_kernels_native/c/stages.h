// An op is one or two stages. A stage's items are independent, and threads share them out.
#pragma once

#include <stdbool.h>

#include "ops.h"

struct stage {
    void (*work)(const void *op, int64_t item);
    int64_t items;
    bool uneven;  // Its items differ in cost, and the costly ones may come first.
};

struct stages {
    struct stage first, second;
};

struct stages project_stages(const struct project *op);
struct stages unpack_stages(const struct unpack *op);
struct stages rowwise_stages(const struct rowwise *op);
struct stages heads_stages(const struct heads *op);
struct stages attend_stages(const struct attend *op);
struct stages sample_stages(const struct sample *op);
