// The entries of the tables that tables.c makes.
#ifndef FASTOPS_TABLES_H
#define FASTOPS_TABLES_H

#include "fastops/kernel.h"

// Along one axis: output i covers inputs [start, end), and an average divides by the product of both axes'
// counts.
typedef struct {
    dim start, end, count;
} pool_window;

// Along one axis of a folded dx, an input's shares lie evenly spaced.
typedef struct {
    dim first, count;
} share_run;

#endif
