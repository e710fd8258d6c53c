// Connectionist temporal classification (Graves et al., 2006), in logarithms. A sample's states are its
// labels, with a blank before and after each; vectors run along those.
#include "pack.h"

RECORD(labelling, {
    const dim *targets, *input_lengths, *target_lengths;
    dim steps, samples, classes, blank;
    dim longest;   // labels that a sample may have
    dim is_padded; // the targets are (samples, longest); else they lie back to back, and that is their number
});

enum {
    BAD_INPUT_LENGTH = -1,
    BAD_TARGET_LENGTH = -2
}; // as in fastops/_ops/ctc.py; a bad label fails at its sample

// Gives where each sample's labels start.
KERNEL(check_ctc, {
    labelling l;
    dim *firsts;
    guard check;
}) {
    const labelling l = p->l;
    for (dim n = 0, first = 0; n < l.samples; first += l.is_padded ? l.longest : l.target_lengths[n], n++) {
        const dim steps = l.input_lengths[n], labels = l.target_lengths[n];
        if (steps < 0 || steps > l.steps) {
            fail(&p->check, BAD_INPUT_LENGTH, steps);
            return;
        }
        if (labels < 0 || labels > l.longest - (l.is_padded ? 0 : first)) {
            fail(&p->check, BAD_TARGET_LENGTH, labels);
            return;
        }
        for (dim i = first; i < first + labels; i++) {
            if (l.targets[i] < 0 || l.targets[i] >= l.classes || l.targets[i] == l.blank) {
                fail(&p->check, n, l.targets[i]);
                return;
            }
        }
        p->firsts[n] = first;
    }
}

INLINE vec log_of_three(vec a, vec b, vec c) {
    const int N = 3;
    const vec top = above_lowest(vmax(a, vmax(b, c)));
    vec terms[BUNCH] = {a - top, b - top, c - top};
    vexp_each(N, terms);
    return top + vlog(terms[0] + terms[1] + terms[2]);
}

// A task takes a block of samples. `slopes` is each loss's gradient: minus the share of the paths through a
// class.
KERNEL(ctc, {
    labelling l;
    const real *log_probs; // (steps, samples, classes)
    const dim *firsts;
    real *losses, *slopes;
    dim block, room; // of a row of states, with two vectors to spare
    dim zero_infinity;
}) {
    const labelling l = p->l;
    const dim room = p->room, stride = l.samples * l.classes;
    const span samples = block_of(task, p->block, l.samples);
    real *skips = carve(&scratch, room, sizeof(real)), *emitted = carve(&scratch, room, sizeof(real));
    real *later = carve(&scratch, room, sizeof(real)), *shares = carve(&scratch, room, sizeof(real));
    real *alphas = (real *)scratch + LANES; // (steps + 1, room); -infinity lies before each row
    for (dim n = samples.start; n < samples.end; n++) {
        const dim *labels = l.targets + p->firsts[n], steps = l.input_lengths[n], count = l.target_lengths[n];
        const dim states = 2 * count + 1, filled = round_up(states, LANES);
        for (dim s = 0; s < filled + LANES;
             s++) { // a path may jump over the blank between two labels that differ
            skips[s] = s % 2 && s > 1 && s < states && labels[s / 2] != labels[s / 2 - 1] ? 0 : -INFINITY;
            emitted[s] = later[s] = alphas[s - LANES] = -INFINITY;
        }
#define EMIT(t)                                                                                              \
    for (dim s = 0; s < states; s++)                                                                         \
    emitted[s] = p->log_probs[(t) * stride + n * l.classes + (s % 2 ? labels[s / 2] : l.blank)]
        alphas[0] = 0;
        real *alpha = alphas;
        for (dim t = 0; t < steps; t++, alpha += room) {
            EMIT(t);
            vstore(alpha + room - LANES, vset(-INFINITY));
            for (dim s = 0; s < filled; s += LANES) {
                const vec paths = log_of_three(vload(alpha + s), vload(alpha + s - 1),
                                               vload(alpha + s - 2) + vload(skips + s));
                vstore(alpha + room + s, paths + vload(emitted + s));
            }
        }
        const real total = log_of_three(vset(alpha[states - 1]), vset(alpha[states - 2]), vset(-INFINITY))[0];
        const int counts = !(p->zero_infinity && total == -INFINITY);
        p->losses[n] = counts ? -total : 0;
        if (!p->slopes) continue;

        for (dim t = 0; t < l.steps; t++) zero_run(p->slopes + t * stride + n * l.classes, l.classes);
        later[states - 1] = 0; // the paths from each state of the next step, with what that step emits
        for (dim t = steps - 1; t >= 0 && counts; t--, alpha -= room) {
            EMIT(t);
            for (dim s = 0; s < filled; s += LANES) {
                const vec beta = log_of_three(vload(later + s), vload(later + s + 1),
                                              vload(later + s + 2) + vload(skips + s + 2));
                vstore(shares + s, vexp(vload(alpha + s) + beta - vset(total)));
                vstore(later + s, beta + vload(emitted + s));
            }
            real *slopes = p->slopes + t * stride + n * l.classes, blanks = shares[states - 1];
            for (dim i = 0; i < count; i++) blanks += shares[2 * i], slopes[labels[i]] -= shares[2 * i + 1];
            slopes[l.blank] = -blanks;
        }
#undef EMIT
    }
}
