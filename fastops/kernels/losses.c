// The losses that are built on a softmax.
#include "pack.h"
#include "softmax.h"

enum { LABELS_WEIGHT, CLASSES_WEIGHT };
#define LABELS_RUN 4096 // weights that are added in one chain

// Checks the labels, and copies them, so that what is checked is what is used.
// summary = (the labels' total weight, the classes' total weight).
KERNEL(weigh_labels, {
    const dim *labels;
    const real *weight; // or none: all ones
    dim *checked;
    double *summary;
    dim rows, classes, ignored;
    guard check;
}) {
    double total = 0, run = 0;
    for (dim i = 0; i < p->rows; i++) {
        if (i % LABELS_RUN == 0) total += run, run = 0;
        const dim label = p->checked[i] = p->labels[i];
        if (label == p->ignored) continue;
        if (label < 0 || label >= p->classes) {
            fail(&p->check, i, label);
            return;
        }
        run += p->weight ? p->weight[label] : 1;
    }
    double classes = p->weight ? 0 : (double)p->classes;
    for (dim j = 0; p->weight && j < p->classes; j++) classes += p->weight[j];
    p->summary[LABELS_WEIGHT] = total + run, p->summary[CLASSES_WEIGHT] = classes;
}

// Takes the spread targets off a row's gradient, and returns their sum of target * (largest - x).
NOINLINE double smooth_row(real *grad, const real *x, const real *weight, dim classes, real largest,
                           double spread, double inverse) {
    // The whole could overflow, where a logit is masked with the lowest finite number.
    long_sum half = empty_sum();
    FOR_VECTORS (j, n, 0, classes) {
        const vec target = (weight ? vload_n(weight + j, n) : vset(1)) * vset((real)spread);
        const vec half_gap = -below(vload_n(x + j, n) * vset(0.5), vset(largest / 2));
        add_term(&half, vfirst(vweighted(target, half_gap), n, 0));
        vstore_n(grad + j, vfma(target, vset((real)-inverse), vload_n(grad + j, n)), n);
    }
    return 2.0 * whole_sum(half);
}

RECORD(labelled, {
    const real *logits, *weight;
    const dim *labels;
    real *grad, *losses;
    dim classes, ignored;
});

// Up to LANES short rows from `first` on, transposed so that each has a lane. Returns the sum of their
// losses. If that is not finite it has written nothing, and the rows must go one by one.
static real transposed_rows(const labelled *q, dim first, dim n, double inverse, real *transposed) {
    real labels[LANES] = {0}, weights[LANES] = {0}, shares[LANES] = {0};
    for (dim i = 0; i < n; i++) {
        const dim label = q->labels[first + i];
        if (label == q->ignored) continue;
        labels[i] = (real)label, weights[i] = q->weight ? q->weight[label] : 1;
        shares[i] = (real)(weights[i] * inverse);
    }
    copy_matrix(transposed, LANES, q->logits + first * q->classes, 1, q->classes, q->classes, n, 1);
    const vec label = vload(labels);
    vec top = vload(transposed), own = top, number = vzero();
    for (dim c = 1; c < q->classes; c++) {
        number += vset(1), top = vmax(vload(transposed + c * LANES), top);
        own = vselect(vless(label, number), own, vload(transposed + c * LANES));
    }
    exponentials sum = {empty_sum(), vzero()};
    for (dim c = 0; c < q->classes; c++) {
        const vec e = vexp(vload(transposed + c * LANES) - top);
        vstore(transposed + c * LANES, e), add_exponential(&sum, e);
    }
    const vec rest = lane_sums(sum.others), losses = vload(weights) * (vlog1p_whole(rest) + (top - own));
    const real total = vsum(losses);
    if (!isfinite(total)) return total;
    const vec share = vload(shares) / (vset(1) + rest);
    for (dim c = 0; c < q->classes; c++) {
        const vec e = vload(transposed + c * LANES);
        vstore(transposed + c * LANES, vif_equal(label, vset((real)c), (e - vset(1)) - rest, e) * share);
    }
    copy_matrix(q->grad + first * q->classes, q->classes, transposed, 1, LANES, n, q->classes, 0);
    if (q->losses) vstore_n(q->losses + first, losses, n);
    return total;
}

// A row's loss is -sum over classes of target * log p, where target = spread * weight, plus `own` at the
// label. `losses` gets each row's, or `partials` each task's sum; with `mean`, over the labels' total weight.
KERNEL(cross_entropy, {
    labelled l;
    const double *summary;
    double *partials;
    dim rows, block, mean;
    dim transposes; // the rows are short, and there is no smoothing
    double smoothing;
}) {
    const labelled q = p->l;
    real *exps = scratch; // whole vectors, so that reading them back need not wait for a masked store
    const double spread = p->smoothing / (double)q.classes;
    const double spread_weight = spread == 0 ? 0 : spread * p->summary[CLASSES_WEIGHT];
    const double inverse = !p->mean ? 1 : p->summary[LABELS_WEIGHT] == 0 ? 0 : 1 / p->summary[LABELS_WEIGHT];
    double total = 0;
    span s = block_of(task, p->block, p->rows);
    for (dim i = s.start; i < s.end; i++) {
        if (p->transposes && (i - s.start) % LANES == 0) {
            const real sum = transposed_rows(&q, i, min_dim(LANES, s.end - i), inverse, exps);
            if (isfinite(sum)) {
                total += sum, i += LANES - 1;
                continue;
            }
        }
        const real *x = q.logits + i * q.classes;
        real *grad = q.grad + i * q.classes;
        const dim label = q.labels[i];
        if (label == q.ignored) {
            memset(grad, 0, (size_t)q.classes * sizeof(real));
            if (q.losses) q.losses[i] = 0;
            continue;
        }
        const softmax_terms t = exponentiate(exps, x, q.classes, 1);
        const double label_weight = q.weight ? q.weight[label] : 1, own = (1 - p->smoothing) * label_weight;
        const double all = own + spread_weight, share = inverse / (1.0 + t.rest);
        const vec scale = vset((real)(all * share));
        FOR_VECTORS (j, n, 0, q.classes) vstore_n(grad + j, vload_n(exps + j, n) * scale, n);
        double loss = spread == 0 ? 0 : smooth_row(grad, x, q.weight, q.classes, t.largest, spread, inverse);
        // all * p - own, in a form that does not cancel where p is nearly 1.
        const double e = exps[label], excess = spread_weight * e - own * ((1 - e) + t.rest);
        grad[label] = (real)(excess * share - spread * label_weight * inverse);
        loss += all * log_of_one_plus(t.rest);
        if (own != 0 && x[label] != t.largest) loss += own * ((double)t.largest - x[label]);
        if (q.losses) q.losses[i] = (real)loss;
        total += loss;
    }
    if (p->partials) p->partials[task] = inverse == 0 ? NAN : total * inverse;
}

// scale * T^2 KL(teacher || student) at the temperature T, for each row or summed for each task.
//
// With the teacher's p, the student's q and d = log(p / q), a class adds p d + q - p, which is never
// negative. The q - p sum to 0, but without them the terms cancel when the two distributions are close.
KERNEL(kd_loss, {
    const real *student, *teacher;
    real *grad, *losses;
    double *partials;
    dim rows, classes, block;
    double temperature, scale;
}) {
    const kd_loss_args q = *p;
    const real cooling = (real)(1 / q.temperature);
    real *target = scratch;
    double loss = 0;
    span s = block_of(task, q.block, q.rows);
    for (dim i = s.start; i < s.end; i++) {
        const real *student = q.student + i * q.classes, *teacher = q.teacher + i * q.classes;
        real *grad = q.grad + i * q.classes;
        const softmax_terms st = exponentiate(grad, student, q.classes, cooling),
                            te = exponentiate(target, teacher, q.classes, cooling);
        const real excess = st.rest - te.rest; // the offset is the logarithm of the ratio of the two sums
        const vec offset = vset(excess < 0 ? -log_of_one_plus(-excess / (1 + st.rest))
                                           : log_of_one_plus(excess / (1 + te.rest)));
        const real lead = te.largest - st.largest;
        const int level = fabs(lead) < 1; // then teacher - student loses least when it is taken first
        long_sum divergence = empty_sum();
        FOR_VECTORS (j, n, 0, q.classes) {
            const vec wanted = vload_n(target + j, n) * vset(1 / (1 + te.rest)),
                      given = vload_n(grad + j, n) * vset(1 / (1 + st.rest));
            const vec theirs = vload_n(teacher + j, n), ours = vload_n(student + j, n);
            const vec gap = level ? theirs - ours - vset(lead)
                                  : below(theirs, vset(te.largest)) - below(ours, vset(st.largest));
            const vec d = vfma(gap, vset(cooling), offset);
            const vec pd = vselect(vless_equal(wanted, vzero()), vzero(), wanted * d); // 0 log 0 = 0
            const vmask close = vless(vabs(d), vset(LN2 / 2));
            const vec series = pd * d * POLYNOMIAL(EXP_TAIL, -d); // p (e^-d - 1 + d)
            add_term(&divergence, vfirst(vselect(close, series, (given - wanted) + pd), n, 0));
            const vec slope = vselect(close, series - pd, given - wanted);
            vstore_n(grad + j, slope * vset((real)(q.temperature * q.scale)), n);
        }
        const double own = whole_sum(divergence) * q.temperature * q.temperature * q.scale;
        if (q.losses) q.losses[i] = (real)own;
        loss += own;
    }
    if (q.partials) q.partials[task] = loss;
}
