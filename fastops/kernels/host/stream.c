// Runs a pipeline in one OpenMP region.
//
// Each thread has a home range of every primitive's tasks, which keeps its data in its cache. It works
// through those of a wave of independent primitives, and then takes from other homes until the wave is over.
// So threads wait for tasks, not for each other: a late thread holds up nothing that it has not begun, and
// any team completes. benchmarks/simulator.py follows the same rules.
#include "fastops/stream.h"
#include "fastops/simd/control.h"
#include "fastops/system.h"
#include "fastops/team.h"

#include <stdatomic.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#define TASK_BITS 32
#define GROUPS 8       // of homes; only the last to finish in each writes to the line that all threads watch
#define QUICK_VISITS 4 // to homes with nothing left, after which a thread slows down
#define SPINS_BETWEEN_VISITS 32
#define SPINS_BEFORE_YIELD 2000

_Thread_local int64_t fo_skipped;

// On a cache line of its own, with a spare one against the adjacent-line prefetcher.
typedef struct {
    _Alignas(128) _Atomic int64_t value;
} counter;

// One thread's view of a run.
typedef struct {
    const fo_job *job;
    int thread, threads;
    counter *cursors;  // for each home: (turn << TASK_BITS) + the tasks taken from it in that turn
    counter *groups;   // the tasks of this wave that each has finished
    counter *finished; // tasks since the pipeline began, of the groups that are through with their wave
} worker;

// One round of primitives that may run at once.
typedef struct {
    const fo_primitive *first, *end;
    int64_t round;
    int64_t turn;         // of the first; each primitive of each wave is a turn
    int64_t before, goal; // the tasks of all earlier waves, and those with this one's
} wave;

static int64_t tasks_of(const fo_job *job, const fo_primitive *p, int64_t round) {
    return round == 0 || round < fo_value(job, p->rounds) ? fo_value(job, p->tasks) : 0;
}

// Fills in the arguments and returns this thread's scratch.
static void *bind(const worker *w, const fo_primitive *p, int64_t *arguments) {
    const int64_t last = p->words - 1;
    for (int64_t i = 0; i < last; i++) arguments[i] = fo_value(w->job, p->arguments[i]);
    return (void *)(intptr_t)(fo_value(w->job, p->arguments[last]) +
                              w->thread * fo_value(w->job, p->scratch_stride));
}

// `number` counts the tasks of the whole run.
static inline void run_task(const worker *w, const fo_primitive *p, const int64_t *arguments, void *scratch,
                            int64_t task, int64_t number) {
    double *seconds = w->job->task_seconds;
    if (seconds) seconds[number] = -fo_now();
    p->run(arguments, task, scratch);
    if (seconds) seconds[number] += fo_now();
}

static void run_alone(const worker *w, const wave *v) {
    int64_t arguments[FO_MAX_WORDS], number = v->before;
    for (const fo_primitive *p = v->first; p < v->end; p++) {
        const int64_t tasks = tasks_of(w->job, p, v->round);
        void *scratch = tasks ? bind(w, p, arguments) : NULL; // a form that these sizes do not take has none
        for (int64_t task = 0; task < tasks; task++)
            run_task(w, p, arguments, scratch, v->round * tasks + task, number++);
    }
}

// The tasks in the homes below `home`. A primitive with fewer tasks than threads has its first in home
// `shift`, which moves on with each such primitive of a wave. A wave's first stays with the caller, whose
// cache is the likeliest to hold a small step's data.
static int64_t tasks_below(int home, int threads, int64_t tasks, int shift) {
    if (tasks >= threads) return tasks * home / threads;
    return (tasks * (home - shift + threads) + threads - 1) / threads; // with `tasks` added
}

// Those of a wave in the homes from `first` to before `end`.
static int64_t tasks_between(const worker *w, const wave *v, int first, int end) {
    int64_t sum = 0;
    int shift = 0;
    for (const fo_primitive *p = v->first; p < v->end; p++) {
        const int64_t tasks = tasks_of(w->job, p, v->round);
        sum += tasks_below(end, w->threads, tasks, shift) - tasks_below(first, w->threads, tasks, shift);
        if (tasks && tasks < w->threads && ++shift == w->threads) shift = 0;
    }
    return sum;
}

// The next of a home range's `size` tasks, or -1.
static int64_t take(counter *cursor, int64_t turn, int64_t size) {
    const int64_t base = turn << TASK_BITS;
    int64_t seen = atomic_load_explicit(&cursor->value, memory_order_relaxed);
    for (;;) {
        const int64_t taken = seen < base ? 0 : seen - base;
        if (taken >= size) return -1;
        if (atomic_compare_exchange_weak(&cursor->value, &seen, base + taken + 1)) return taken;
    }
}

static void count_finished(const worker *w, const wave *v, int home, int64_t done) {
    if (w->threads > GROUPS) {
        const int size = (w->threads + GROUPS - 1) / GROUPS, first = home - home % size;
        const int64_t all = tasks_between(w, v, first, first + size < w->threads ? first + size : w->threads);
        counter *group = w->groups + home / size;
        if (done < all && atomic_fetch_add(&group->value, done) + done < all) return;
        if (done < all) atomic_store_explicit(&group->value, 0, memory_order_relaxed);
        done = all;
    }
    atomic_fetch_add(&w->finished->value, done);
}

// Runs what is left of a wave's tasks in one home, and returns whether there was any.
static int visit(const worker *w, const wave *v, int home) {
    int64_t arguments[FO_MAX_WORDS], done = 0, number = v->before;
    int shift = 0;
    for (const fo_primitive *p = v->first; p < v->end; p++) {
        const int64_t tasks = tasks_of(w->job, p, v->round), turn = v->turn + (p - v->first);
        const int64_t first = tasks_below(home, w->threads, tasks, shift),
                      size = tasks_below(home + 1, w->threads, tasks, shift) - first;
        int64_t taken = size ? take(w->cursors + home, turn, size) : -1;
        void *scratch = taken >= 0 ? bind(w, p, arguments) : NULL;
        for (; taken >= 0; taken = taken + 1 < size ? take(w->cursors + home, turn, size) : -1, done++) {
            const int64_t task = first + taken < tasks ? first + taken : first + taken - tasks;
            run_task(w, p, arguments, scratch, v->round * tasks + task, number + task);
        }
        number += tasks;
        if (tasks && tasks < w->threads && ++shift == w->threads) shift = 0;
    }
    if (done) count_finished(w, v, home, done);
    return done > 0;
}

static int is_over(const worker *w, const wave *v) {
    return atomic_load_explicit(&w->finished->value, memory_order_acquire) >= v->goal;
}

// Uneven work tends to lie in neighbouring homes, so a thread's visits step far, yet reach every home.
static int stride_of_visits(int threads) {
    for (int stride = threads * 3 / 8 | 1;; stride++) {
        int a = threads, b = stride;
        for (int rest; b; a = b, b = rest) rest = a % b;
        if (a == 1) return stride;
    }
}

// Returns the part of its wait that was too long to be spun through. Beyond a few quick visits, a thread
// looks at the others' cursors only as often as it has time on its hands. One without tasks of its own makes
// no quick visits, which would snatch tasks from the threads that have their data.
static double share(const worker *w, const wave *v, int stride) {
    int quick = visit(w, v, w->thread) ? QUICK_VISITS : 0, home = (w->thread + stride) % w->threads;
    double since = 0;
    for (int spins = 0; !is_over(w, v);) {
        if (home != w->thread && (quick > 0 || spins >= SPINS_BETWEEN_VISITS)) {
            quick = visit(w, v, home) ? QUICK_VISITS : quick - 1;
            home = (home + stride) % w->threads, spins = 0;
        } else if (spins < SPINS_BEFORE_YIELD) {
            spin_pause(), spins++;
        } else {
            if (since == 0) since = fo_now();
            fo_yield();
        }
    }
    return since == 0 ? 0 : fo_now() - since;
}

// Returns the time that this thread spent in long waits for others.
static double work(const worker *w) {
    const fo_job *job = w->job;
    const uint64_t mode = get_float_mode();
    set_float_mode(KERNEL_FLOAT_MODE);
    const int stride = stride_of_visits(w->threads);
    const int64_t *fault = (const int64_t *)(intptr_t)job->slots[FO_FAULT_SLOT];
    double waited = 0;
    // A late thread may see the fault of a later wave, and leave early. The one that found it finishes that
    // wave.
    for (wave v = {.end = job->pipeline}; v.end < job->pipeline + job->count;) {
        v.first = v.end;
        while (!(v.end++)->ends_wave && !job->measures) continue;
        fo_measure *measure = job->measures ? job->measures + (v.first - job->pipeline) : NULL;
        if (measure) fo_skipped = 0;
        if (measure && w->thread == 0) measure->seconds -= fo_now();
        for (v.round = 0;; v.round++, v.turn += v.end - v.first) {
            v.before = v.goal;
            for (const fo_primitive *p = v.first; p < v.end; p++) v.goal += tasks_of(job, p, v.round);
            if (v.goal == v.before) break;
            if (w->threads > 1)
                waited += share(w, &v, stride);
            else
                run_alone(w, &v);
        }
        if (measure && w->thread == 0) measure->seconds += fo_now();
        if (measure && fo_skipped) {
#ifdef _OPENMP
#pragma omp atomic
#endif
            measure->skipped += (double)fo_skipped;
        }
        if (__atomic_load_n(fault, __ATOMIC_RELAXED)) break;
    }
    set_float_mode(mode);
    return waited;
}

#ifdef _OPENMP
// The region may have threads beyond those that work. Returns an estimate of one thread's seconds.
static double work_in_team(const fo_job *job, int threads, int region) {
    counter counters[1 + GROUPS + threads];
    for (int i = 0; i < 1 + GROUPS + threads; i++) atomic_init(&counters[i].value, 0);
    double worked[threads];
    for (int i = 0; i < threads; i++) worked[i] = 0;
#pragma omp parallel num_threads(region)
    {
        const int granted = omp_get_num_threads();
        const worker w = {job,
                          omp_get_thread_num(),
                          granted < threads ? granted : threads,
                          counters + 1 + GROUPS,
                          counters + 1,
                          counters};
        if (w.thread < threads) {
            const double begin = fo_now(), waited = work(&w);
            worked[w.thread] = fo_now() - begin - waited;
        }
    }
    // Alone, the caller would have had everyone's work. A helper that took longer than it had lost its core.
    double alone = 0;
    for (int i = 0; i < threads; i++) alone += worked[i] < worked[0] ? worked[i] : worked[0];
    return alone;
}
#endif

void fo_run(const fo_job *job) {
    const worker alone = {.job = job, .threads = 1};
#ifdef _OPENMP
    if (job->threads > 1 && job->task_seconds) { // tasks are timed to learn about this very team
        work_in_team(job, job->threads, fo_team_region(job->threads, job->most_threads));
        return;
    }
    if (job->threads > 1) {
        const double start = fo_now();
        int halvings = fo_pace_halvings(start), most = job->most_threads;
        if (halvings && most > 2 && most > omp_get_num_procs()) // the surplus goes first, and all at once
            most = omp_get_num_procs(), halvings--;
        const int threads = (job->threads < most ? job->threads : most) >> halvings;
        if (threads > 1 && !fo_pace_is_on_trial(job->pace)) {
            const int region = fo_team_region(threads, most >> halvings);
            const double estimate = work_in_team(job, threads, region), end = fo_now();
            fo_pace_report(job->pace, job->cycles, end, end - start, estimate);
        } else {
            work(&alone);
            fo_pace_report_alone(job->pace, job->cycles, fo_now() - start);
        }
        return;
    }
#endif
    work(&alone);
}
