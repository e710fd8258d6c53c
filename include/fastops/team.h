// How many threads to use, and when to do without them.
#ifndef FASTOPS_TEAM_H
#define FASTOPS_TEAM_H

// The OpenMP version as yyyymm, or 0 in a build without it.
int fo_openmp_version(void);

// Call once. `requested` is OMP_NUM_THREADS and `quota` the cgroup's cores; 0 stands for none.
void fo_team_init(int requested, int quota);
void fo_team_set_size(int threads);

// OpenMP's limit for this thread. Setting it to what it is already cannot be noticed, so a limit can also be
// stated here; FO_MAX_THREADS stands for none. threadpoolctl knows this library by the exported name.
int fo_openmp_limit(void);
int fo_team_limit(void);
__attribute__((visibility("default"))) void fo_team_set_limit(int threads);

// Writes the numbers of up to `capacity` CPUs that OpenMP binds threads to, and returns how many there are: 0
// unless it binds them.
int fo_bound_cpus(int *cpus, int capacity);

// The threads that a call from this thread may use. `fresh` reads the affinity mask now, not once in a while.
int fo_team_size(int fresh);

double fo_now(void);

// What is known of one pipeline's speed; zeros at first. Races between callers only blur it.
typedef struct {
    _Atomic double alone;       // seconds of its latest run without the team
    _Atomic double cycles;      // of that run; it tells nothing of a run at quite other sizes
    _Atomic double since_trial; // the team's time on it since then, in multiples of one thread's
    _Atomic int trial_runs;     // those that are still to be made without the team
} fo_pace;

// A team is slower than one thread when it has to queue for cores, or when its cores share no cache and the
// work is small. The stream asks before each run whether to use the team, and reports how long the run took.
// `estimate` is what one thread would have needed, going by the team's own times.
int fo_team_pays(const fo_pace *pace, double now);
void fo_team_report(fo_pace *pace, double cycles, double now, double took, double estimate);
void fo_team_report_alone(fo_pace *pace, double cycles, double took);

#endif
