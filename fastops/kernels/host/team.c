#include "fastops/team.h"
#include "fastops/stream.h"

#include <string.h>

// libgomp ends the threads that a smaller region leaves out, and starting one again costs as much as waking
// it some dozens of times. So a region keeps the size of the last until so many in a row have wanted less.
#define REGIONS_BEFORE_SHRINKING 32

int fo_team_region(int wanted, int most) {
    static _Thread_local int size, smaller_regions, most_wanted; // each caller has a pool of its own
    if (wanted >= size || size > most) {
        size = wanted, smaller_regions = most_wanted = 0;
    } else {
        if (wanted > most_wanted) most_wanted = wanted;
        if (++smaller_regions == REGIONS_BEFORE_SHRINKING)
            size = most_wanted, smaller_regions = most_wanted = 0;
    }
    return size;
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
    static int counted[FO_MAX_CPUS], counted_count;
    int cpus[FO_MAX_CPUS];
    int count = fo_bound_cpus(cpus, FO_MAX_CPUS); // a bound caller's mask is only its place
    if (!count) count = fo_affinity(cpus);
    if (!count) {
        count = omp_get_num_procs();
        for (int cpu = 0; cpu < count && cpu < FO_MAX_CPUS; cpu++) cpus[cpu] = cpu;
    }
    if (count > FO_MAX_CPUS) return omp_get_num_procs();
    if (count == counted_count && !memcmp(cpus, counted, count * sizeof *cpus)) return cores;
    memcpy(counted, cpus, count * sizeof *cpus), counted_count = count;
    return fo_count_cores(cpus, count);
}

int fo_openmp_version(void) { return _OPENMP; }

void fo_team_init(int requested, int quota) {
    chosen = requested, quota_cores = quota;
    openmp_default = requested ? requested : omp_get_num_procs();
    fo_at_fork(before_fork, NULL);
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
