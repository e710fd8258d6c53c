// Runs a pipeline in one OpenMP region.
//
// Each thread works through its home range of a primitive's tasks, which keeps its data in its cache, and
// then takes from the others' ranges. Threads wait only at the end of a wave of independent primitives, and
// then for tasks, not for each other: a late thread holds up nothing that it has not begun, and any team
// completes.
#include "fastops/simd/control.h"
#include "fastops/stream.h"
#include "fastops/team.h"

#include <sched.h>
#include <stdatomic.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#define TASK_BITS 40
#define SPINS_BEFORE_YIELD 2000

_Thread_local int64_t fo_skipped;

// On a cache line of its own, with a spare one against the adjacent-line prefetcher.
typedef struct {
    _Alignas(128) _Atomic int64_t value;
} counter;

typedef struct {
    const fo_primitive *pipeline;
    int64_t count;
    const int64_t *slots, *sizes;
    fo_measure *measures;
    int threads;
    counter *cursors;  // for each home range: (primitive << TASK_BITS) + the tasks taken from it
    counter *finished; // tasks finished since the pipeline began
} stream;

static int64_t value_of(const stream *s, fo_argument x) {
    return x.word + s->sizes[x.size] + s->slots[x.slot];
}

// Fills in the arguments and returns this thread's scratch.
static void *bind(const stream *s, const fo_primitive *p, int thread, int64_t *arguments) {
    const int64_t last = p->words - 1;
    for (int64_t i = 0; i < last; i++) arguments[i] = value_of(s, p->arguments[i]);
    return (void *)(intptr_t)(value_of(s, p->arguments[last]) + thread * value_of(s, p->scratch_stride));
}

static void run_alone(const stream *s, const fo_primitive *p) {
    const int64_t tasks = value_of(s, p->tasks);
    if (tasks == 0) return; // a form that these sizes do not take
    int64_t arguments[FO_MAX_WORDS];
    void *scratch = bind(s, p, 0, arguments);
    for (int64_t task = 0; task < tasks; task++) p->run(arguments, task, scratch);
}

// The next of a home range's `size` tasks, or -1.
static int64_t take(counter *cursor, int64_t primitive, int64_t size) {
    const int64_t base = primitive << TASK_BITS;
    int64_t seen = atomic_load_explicit(&cursor->value, memory_order_relaxed);
    for (;;) {
        const int64_t taken = seen < base ? 0 : seen - base;
        if (taken >= size) return -1;
        if (atomic_compare_exchange_weak(&cursor->value, &seen, base + taken + 1)) return taken;
    }
}

// Runs what this thread can get of a primitive's tasks.
static void share(const stream *s, int64_t index, int thread) {
    const fo_primitive *p = s->pipeline + index;
    const int64_t tasks = value_of(s, p->tasks);
    if (tasks == 0) return;
    if (tasks == 1) { // the caller's cache is the likeliest to hold a small step's data
        if (thread == 0) run_alone(s, p), atomic_fetch_add(&s->finished->value, 1);
        return;
    }
    int64_t arguments[FO_MAX_WORDS], done = 0;
    void *scratch = bind(s, p, thread, arguments);
    for (int turn = 0; turn < s->threads; turn++) {
        const int home = (thread + turn) % s->threads;
        const int64_t first = tasks * home / s->threads, size = tasks * (home + 1) / s->threads - first;
        for (int64_t task; (task = take(s->cursors + home, index, size)) >= 0; done++)
            p->run(arguments, first + task, scratch);
    }
    if (done) atomic_fetch_add(&s->finished->value, done);
}

// Waits until `goal` tasks are finished. Returns the part of the wait that was too long to be spun through.
static double wait_for(const stream *s, int64_t goal) {
    double since = 0;
    for (int spins = 0; atomic_load_explicit(&s->finished->value, memory_order_acquire) < goal;) {
        if (spins < SPINS_BEFORE_YIELD) {
            spin_pause(), spins++;
        } else {
            if (since == 0) since = fo_now();
            sched_yield();
        }
    }
    return since == 0 ? 0 : fo_now() - since;
}

// Returns the time that this thread spent in long waits for others.
static double work(const stream *s, int thread) {
    const uint64_t mode = get_float_mode();
    set_float_mode(KERNEL_FLOAT_MODE);
    double waited = 0;
    // Checks run on thread 0 and end their wave, so no thread that leaves early is still waited for.
    const int64_t *fault = (const int64_t *)(intptr_t)s->slots[FO_FAULT_SLOT];
    for (int64_t index = 0, goal = 0; index < s->count; index++) {
        const fo_primitive *p = s->pipeline + index;
        fo_measure *measure = s->measures ? s->measures + index : NULL;
        if (measure) fo_skipped = 0;
        if (measure && thread == 0) measure->seconds -= fo_now();
        if (s->threads > 1) {
            share(s, index, thread);
            goal += value_of(s, p->tasks);
            if (p->ends_wave || measure) waited += wait_for(s, goal); // a timed primitive runs by itself
        } else {
            run_alone(s, p);
        }
        if (measure && thread == 0) measure->seconds += fo_now();
        if (measure && fo_skipped) {
#pragma omp atomic
            measure->skipped += (double)fo_skipped;
        }
        if (p->ends_wave && __atomic_load_n(fault, __ATOMIC_RELAXED)) break;
    }
    set_float_mode(mode);
    return waited;
}

#ifdef _OPENMP
// Returns an estimate of the seconds that one thread would have needed.
static double work_in_team(stream s, int threads) {
    counter counters[threads + 1];
    for (int i = 0; i <= threads; i++) atomic_init(&counters[i].value, 0);
    s.threads = threads, s.cursors = counters, s.finished = counters + threads;
    double worked[threads];
    for (int i = 0; i < threads; i++) worked[i] = 0;
#pragma omp parallel num_threads(threads)
    {
        const int thread = omp_get_thread_num();
        const double begin = fo_now(), waited = work(&s, thread);
        worked[thread] = fo_now() - begin - waited;
    }
    // Alone, the caller would have had everyone's work. A helper that took longer than it had lost its core.
    double alone = 0;
    for (int i = 0; i < threads; i++) alone += worked[i] < worked[0] ? worked[i] : worked[0];
    return alone;
}
#endif

void fo_run(const fo_primitive *pipeline, int64_t count, const int64_t *slots, const int64_t *sizes,
            int threads, double cycles, fo_pace *pace, fo_measure *measures) {
    const stream s = {pipeline, count, slots, sizes, measures, 1, NULL, NULL};
#ifdef _OPENMP
    if (threads > 1) {
        const double start = fo_now();
        if (fo_team_pays(pace, start)) {
            const double estimate = work_in_team(s, threads), end = fo_now();
            fo_team_report(pace, cycles, end, end - start, estimate);
        } else {
            work(&s, 0);
            fo_team_report_alone(pace, cycles, fo_now() - start);
        }
        return;
    }
#endif
    work(&s, 0);
}
