// A sum in registers whose rounding error does not grow with its length.
//
// In one plain chain, a million terms of 0.7 come to 0.693 each. Here terms are added in short runs, and what
// the total loses of one run is carried into the next. Sums that are built up in memory are kept short by the
// planner instead: see Builder.split.
#ifndef FASTOPS_LONG_SUM_H
#define FASTOPS_LONG_SUM_H

#include "fastops/kernel.h"

#define LONG_SUM_RUN 64

// One sum in each lane.
typedef struct {
    vec total, run;
    uint64_t terms;
} long_sum;

INLINE long_sum empty_sum(void) { return (long_sum){vzero(), vzero(), 0}; }

INLINE void count_term(long_sum *s) {
    if (__builtin_expect(++s->terms % LONG_SUM_RUN != 0, 1)) return;
    const vec total = s->total + s->run, lost = s->run - (total - s->total);
    s->total = total;
    s->run = vselect(vless(vabs(total), vset(INFINITY)), lost, vzero()); // an infinity must not become NaN
}

INLINE void add_term(long_sum *s, vec term) { s->run += term, count_term(s); }
INLINE void add_product(long_sum *s, vec a, vec b) { s->run = vfma(a, b, s->run), count_term(s); }
INLINE vec lane_sums(long_sum s) { return s.total + s.run; }
INLINE real whole_sum(long_sum s) { return vsum(lane_sums(s)); }

#endif
