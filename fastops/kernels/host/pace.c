#include "fastops/pace.h"

#include <math.h>
#include <stdatomic.h>

// The team banks what its regions gain over one thread. When losses empty the account it is halved, for a
// rest of several times the debt, so that trying again costs little. It doubles again after each such rest.
// The factor doubles with each debt that follows another, so a few stalls of the machine cost less than a
// lasting neighbour. Races between callers only blur this estimate.
#define MOST_CREDIT 0.005 // seconds
#define MOST_REST_PER_DEBT 16
#define LONGEST_REST 0.25
#define CALM_SPELL 0.5   // a debt after so long without one is a stall of the machine, not a busy neighbour
#define MOST_HALVINGS 10 // they leave one thread of the largest team

static _Atomic double credit = MOST_CREDIT, resting_since, rest, rest_per_debt;
static _Atomic int halvings; // at the start of the rest

#define PEEK(x) atomic_load_explicit(&(x), memory_order_relaxed)
#define POKE(x, value) atomic_store_explicit(&(x), value, memory_order_relaxed)

int fo_pace_halvings(double now) {
    const double rested = fmax(now - PEEK(resting_since), 0), length = PEEK(rest);
    const int count = PEEK(halvings);
    return rested < count * length ? count - (int)(rested / length) : 0;
}

static void bank(double now, double gain) {
    double balance = PEEK(credit) + gain;
    if (balance < -MOST_CREDIT / 8) {
        const int count = fo_pace_halvings(now),
                  is_stall = now - resting_since - halvings * rest > CALM_SPELL;
        rest_per_debt = is_stall ? 0 : fmin(fmax(2 * rest_per_debt, 1), MOST_REST_PER_DEBT);
        resting_since = now;
        rest = fmin(-balance * rest_per_debt, LONGEST_REST);
        halvings = count + (count < MOST_HALVINGS);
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

int fo_pace_is_on_trial(const fo_pace *pace) { return PEEK(pace->trial_runs) > 0; }

void fo_pace_report(fo_pace *pace, double cycles, double now, double took, double estimate) {
    const double growth = (cycles + 1) / (PEEK(pace->cycles) + 1);
    const double measured = growth < MOST_GROWTH && growth > 1 / MOST_GROWTH ? PEEK(pace->alone) * growth : 0,
                 alone = measured > 0 && measured < estimate ? measured : estimate;
    bank(now, alone - took); // a measurement that has become too low brings on a rest, which renews it
    if (alone <= 0 || alone > LONGEST_TRIAL) return;
    POKE(pace->since_trial, PEEK(pace->since_trial) + took / alone);
    if (PEEK(pace->since_trial) > TEAM_PER_TRIAL) POKE(pace->trial_runs, TRIAL_RUNS);
}

void fo_pace_report_alone(fo_pace *pace, double cycles, double took) {
    const int runs = PEEK(pace->trial_runs);
    if (runs) POKE(pace->trial_runs, runs - 1);
    POKE(pace->alone, took), POKE(pace->cycles, cycles), POKE(pace->since_trial, 0);
}
