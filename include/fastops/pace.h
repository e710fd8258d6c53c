// When to do with fewer threads than a pipeline was planned for.
#ifndef FASTOPS_PACE_H
#define FASTOPS_PACE_H

// What is known of one pipeline's speed; zeros at first. Races between callers only blur it.
typedef struct {
    _Atomic double alone;       // seconds of its latest run without the team
    _Atomic double cycles;      // of that run; it tells nothing of a run at quite other sizes
    _Atomic double since_trial; // the team's time on it since then, in multiples of one thread's
    _Atomic int trial_runs;     // those that are still to be made without the team
} fo_pace;

// A team is slower than one thread when it has to queue for cores, or when its cores share no cache and the
// work is small. The stream asks before each run how often to halve the team, and reports how long the run
// took. `estimate` is what one thread would have needed, going by the team's own times.
int fo_pace_halvings(double now);
int fo_pace_is_on_trial(const fo_pace *pace);
void fo_pace_report(fo_pace *pace, double cycles, double now, double took, double estimate);
void fo_pace_report_alone(fo_pace *pace, double cycles, double took);

#endif
