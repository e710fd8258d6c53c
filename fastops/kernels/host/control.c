// Loops and calls of the host. Each stretch of kernels between them is a pipeline of its own, so no thread of
// a team ever has to follow a decision. fastops/_plan/control.py writes these primitives.
#include "fastops/stream.h"
#include "fastops/system.h"

#include <stddef.h>

// The arguments. The first two are for the stretch that follows.
enum { THREADS, CYCLES };
enum { LOOP_COUNT = 2, LOOP_WHEN, LOOP_LENGTH }; // the length counts the primitives up to its FO_REPEAT
enum { CURSOR_SLOT = 2, CURSOR_BASE, CURSOR_STRIDE, CURSOR_MASK };
enum { HOST_NUMBER = 2 };

#define ENDLESS INT64_MAX // the count of a loop that only its flag ends
#define POLL_SECONDS 0.05 // between two looks for Ctrl-C, each of which takes the GIL

static int64_t argument(const fo_job *job, int64_t at, int index) {
    return fo_value(job, job->pipeline[at].arguments[index]);
}

static int64_t *fault_of(const fo_job *job) { return (int64_t *)(intptr_t)job->slots[FO_FAULT_SLOT]; }

// Returns where the stretch ends.
static int64_t run_stretch(const fo_job *job, int64_t first) {
    fo_job stretch = *job;
    stretch.pipeline += first, stretch.pace += first, stretch.count = 1, stretch.task_seconds = NULL;
    while (first + stretch.count < job->count && stretch.pipeline[stretch.count].kind == FO_KERNEL)
        stretch.count++;
    if (job->measures) stretch.measures += first;
    if (first) {
        stretch.threads = (int)argument(job, first - 1, THREADS);
        stretch.cycles = (double)argument(job, first - 1, CYCLES);
    }
    fo_run(&stretch);
    return first + stretch.count;
}

static void call_host(const fo_job *job, int64_t at) {
    if (job->measures) job->measures[at].seconds -= fo_now();
    if (job->host(job->context, argument(job, at, HOST_NUMBER))) *fault_of(job) = -1;
    if (job->measures) job->measures[at].seconds += fo_now();
}

// `due` is 0 until a run's first look at the clock.
static void poll_signals(const fo_job *job, double *due) {
    const double now = fo_now();
    if (now < *due) return;
    if (*due && job->host(job->context, FO_POLL)) *fault_of(job) = -1;
    *due = now + POLL_SECONDS;
}

static void run_between(const fo_job *job, int64_t at, int64_t end, int64_t iteration, double *due) {
    while (at < end && !*fault_of(job)) {
        const int64_t kind = job->pipeline[at].kind;
        if (kind == FO_KERNEL) {
            at = run_stretch(job, at);
        } else if (kind == FO_LOOP) {
            const int64_t *when = (const int64_t *)(intptr_t)argument(job, at, LOOP_WHEN);
            const int64_t count = argument(job, at, LOOP_COUNT), repeat = at + argument(job, at, LOOP_LENGTH);
            for (int64_t i = 0; i < count && (!when || *when) && !*fault_of(job); i++) {
                run_between(job, at + 1, repeat, i, due);
                if (count == ENDLESS && !*fault_of(job)) poll_signals(job, due);
            }
            at = repeat + 1;
        } else if (kind == FO_CURSOR) {
            const int64_t steps = iteration & argument(job, at, CURSOR_MASK);
            job->cursors[argument(job, at, CURSOR_SLOT)] =
                argument(job, at, CURSOR_BASE) + steps * argument(job, at, CURSOR_STRIDE);
            at++;
        } else {
            call_host(job, at++);
        }
    }
}

void fo_run_controlled(const fo_job *job) { run_between(job, 0, job->count, 0, &(double){0}); }
