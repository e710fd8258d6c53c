// How many threads to use.
#ifndef FASTOPS_TEAM_H
#define FASTOPS_TEAM_H

#include "fastops/system.h"

// The OpenMP version as yyyymm, or 0 in a build without it.
int fo_openmp_version(void);

#define FO_FULL_SPEED 1024

typedef struct {
    int core;  // the lowest number among the CPUs that share it
    int speed; // up to FO_FULL_SPEED; 0 if nothing is known of this CPU, which then counts as a core
} fo_cpu;

void fo_describe_cpu(int number, fo_cpu cpu);
int fo_count_cores(const int *cpus, int count); // those that are worth a thread

// Call once. `requested` is OMP_NUM_THREADS and `quota` the cgroup's cores; 0 stands for none.
void fo_team_init(int requested, int quota);
void fo_team_set_size(int threads);

// OpenMP's limit for this thread. Setting it to what it is already cannot be noticed, so a limit can also be
// stated here; FO_MAX_THREADS stands for none. threadpoolctl knows this library by the exported name.
int fo_openmp_limit(void);
int fo_team_limit(void);
FO_EXPORTED void fo_team_set_limit(int threads);

// Writes the numbers of up to `capacity` CPUs that OpenMP binds threads to, and returns how many there are: 0
// unless it binds them.
int fo_bound_cpus(int *cpus, int capacity);

// The threads that a call from this thread may use. `fresh` reads the affinity mask now, not once in a while.
int fo_team_size(int fresh);

// The size of the next OpenMP region, which has work for `wanted` threads and may have `most`.
int fo_team_region(int wanted, int most);

#endif
