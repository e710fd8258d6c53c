#define _GNU_SOURCE // for sched_getaffinity
#include "fastops/team.h"
#include "fastops/stream.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

double fo_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// The team banks what its regions gain over one thread. When losses empty the account it rests for several
// times the debt, so that trying again costs little. The factor doubles with each debt that follows another,
// so a few stalls of the machine cost less than a lasting neighbour. Races between callers only blur this
// estimate.
#define MOST_CREDIT 0.005 // seconds
#define MOST_REST_PER_DEBT 16
#define LONGEST_REST 0.25
#define CALM_SPELL 0.5 // a debt after so long without one is a stall of the machine, not a busy neighbour

static _Atomic double credit = MOST_CREDIT, resting_until, calm_since, rest_per_debt;

#define PEEK(x) atomic_load_explicit(&(x), memory_order_relaxed)
#define POKE(x, value) atomic_store_explicit(&(x), value, memory_order_relaxed)

static void bank(double now, double gain) {
    double balance = PEEK(credit) + gain;
    if (balance < -MOST_CREDIT / 8) {
        const double factor = now - calm_since > CALM_SPELL
                                  ? 0
                                  : fmin(fmax(2 * rest_per_debt, 1), MOST_REST_PER_DEBT),
                     rest = -balance * factor;
        rest_per_debt = factor;
        calm_since = resting_until = now + (rest < LONGEST_REST ? rest : LONGEST_REST);
        balance = 0;
    }
    POKE(credit, balance < MOST_CREDIT ? balance : MOST_CREDIT);
}

// Waiting for another core's cache lines looks like work, so the estimate misses it. Between chiplets, where
// a host may move a virtual CPU at any time, it doubles a small step. Only a trial on one thread shows that.
#define LONGEST_TRIAL 0.005 // seconds; a longer pipeline has work enough for what it hands over
#define TRIAL_RUNS 2        // the first only gathers the data in one cache
#define TEAM_PER_TRIAL 200  // in the unit of `since_trial`, so trials take about 1% of the time
#define MOST_GROWTH 1.25    // of the work, within which a trial's time is scaled to other sizes

int fo_team_pays(const fo_pace *pace, double now) {
    return now >= PEEK(resting_until) && !PEEK(pace->trial_runs);
}

void fo_team_report(fo_pace *pace, double cycles, double now, double took, double estimate) {
    const double growth = (cycles + 1) / (PEEK(pace->cycles) + 1);
    const double measured = growth < MOST_GROWTH && growth > 1 / MOST_GROWTH ? PEEK(pace->alone) * growth : 0,
                 alone = measured > 0 && measured < estimate ? measured : estimate;
    bank(now, alone - took); // a measurement that has become too low brings on a rest, which renews it
    if (alone <= 0 || alone > LONGEST_TRIAL) return;
    POKE(pace->since_trial, PEEK(pace->since_trial) + took / alone);
    if (PEEK(pace->since_trial) > TEAM_PER_TRIAL) POKE(pace->trial_runs, TRIAL_RUNS);
}

void fo_team_report_alone(fo_pace *pace, double cycles, double took) {
    const int runs = PEEK(pace->trial_runs);
    if (runs) POKE(pace->trial_runs, runs - 1);
    POKE(pace->alone, took), POKE(pace->cycles, cycles), POKE(pace->since_trial, 0);
}

static _Thread_local int stated_limit = FO_MAX_THREADS;

int fo_team_limit(void) { return stated_limit; }
void fo_team_set_limit(int threads) { stated_limit = threads > 1 ? threads : 1; }

#ifdef _OPENMP
#include <omp.h>

#define CALLS_BETWEEN_AFFINITY_CHECKS 256

// The GIL guards these.
static int chosen, quota_cores, cores, calls;
static int openmp_default;                // a thread's OpenMP limit while nobody has changed it
static _Thread_local int overruled_limit; // this thread's limit when it last chose a size

// libgomp's threads do not exist in a forked child, which would wait for them for ever. Ending the pool
// first makes parent and child each start a new one. LLVM's runtime has fork handlers of its own.
static void before_fork(void) {
#ifndef KMP_VERSION_MAJOR
    omp_pause_resource_all(omp_pause_soft);
#endif
    calls = 0;
}

static int usable_cores(void) {
#ifdef CPU_COUNT
    cpu_set_t mask; // with bound threads, the caller's mask is only its own place
    if (omp_get_proc_bind() == omp_proc_bind_false && sched_getaffinity(0, sizeof mask, &mask) == 0)
        return CPU_COUNT(&mask);
#endif
    return omp_get_num_procs();
}

int fo_openmp_version(void) { return _OPENMP; }

void fo_team_init(int requested, int quota) {
    chosen = requested, quota_cores = quota;
    openmp_default = requested ? requested : omp_get_num_procs();
    pthread_atfork(before_fork, NULL, NULL);
}

void fo_team_set_size(int threads) {
    chosen = threads, overruled_limit = omp_get_max_threads(), stated_limit = FO_MAX_THREADS;
}

int fo_openmp_limit(void) { return omp_get_max_threads(); }

int fo_bound_cpus(int *cpus, int capacity) {
    int count = 0;
    for (int place = 0; omp_get_proc_bind() != omp_proc_bind_false && place < omp_get_num_places(); place++) {
        const int size = omp_get_place_num_procs(place);
        if (count + size <= capacity) omp_get_place_proc_ids(place, cpus + count);
        count += size;
    }
    return count;
}

int fo_team_size(int fresh) {
    int size = chosen;
    if (!size) {
        if (fresh || calls == 0) cores = usable_cores();
        calls = (calls + 1) % CALLS_BETWEEN_AFFINITY_CHECKS;
        size = quota_cores && quota_cores < cores ? quota_cores : cores;
    }
    const int limit = omp_get_max_threads(); // threadpoolctl lowers this, for the calling thread only
    if (limit < size && limit != openmp_default && limit != overruled_limit) size = limit;
    if (stated_limit < size) size = stated_limit;
    return size < FO_MAX_THREADS ? size : FO_MAX_THREADS;
}
#else
int fo_openmp_version(void) { return 0; }
void fo_team_init(int requested, int quota) {}
void fo_team_set_size(int threads) {}
int fo_openmp_limit(void) { return FO_MAX_THREADS; }
int fo_bound_cpus(int *cpus, int capacity) { return 0; }
int fo_team_size(int fresh) { return 1; }
#endif
