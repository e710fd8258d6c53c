// Softmax along contiguous rows, and the losses that are built on it.
#include "fastops/kernel.h"

typedef struct {
    real largest, sum;
} softmax_terms;

// y = e^((x - largest) * scale). A NaN in the row makes the sum NaN.
INLINE softmax_terms exponentiate(real *y, const real *x, dim columns, real scale) {
    vec top = vset(-INFINITY), sum = vzero();
    FOR_VECTORS (j, n, 0, columns) top = vmax(vfirst(vload_n(x + j, n), n, -INFINITY), top);
    const real largest = vlargest(top);
    FOR_VECTORS (j, n, 0, columns) {
        vec e = vfirst(vexp((vload_n(x + j, n) - vset(largest)) * vset(scale)), n, 0);
        vstore_n(y + j, e, n);
        sum += e;
    }
    return (softmax_terms){largest, vsum(sum)};
}

KERNEL(softmax, {
    const real *x;
    real *y;
    dim rows, columns, block;
}) {
    const dim columns = p->columns;
    span s = block_of(task, p->block, p->rows);
    for (dim i = s.start; i < s.end; i++) {
        real *y = p->y + i * columns;
        const vec inverse = vset(1 / exponentiate(y, p->x + i * columns, columns, 1).sum);
        FOR_VECTORS (j, n, 0, columns) vstore_n(y + j, vload_n(y + j, n) * inverse, n);
    }
}

KERNEL(softmax_grad, {
    const real *y, *dy;
    real *dx;
    dim rows, columns, block;
}) {
    const dim columns = p->columns;
    span s = block_of(task, p->block, p->rows);
    for (dim i = s.start; i < s.end; i++) {
        const real *y = p->y + i * columns, *dy = p->dy + i * columns;
        vec sum = vzero();
        FOR_VECTORS (j, n, 0, columns) sum = vfma(vload_n(y + j, n), vload_n(dy + j, n), sum);
        sum = vset(vsum(sum));
        FOR_VECTORS (j, n, 0, columns)
            vstore_n(p->dx + i * columns + j, vload_n(y + j, n) * (vload_n(dy + j, n) - sum), n);
    }
}

enum { LABELS_FIRST_BAD, LABELS_WEIGHT, CLASSES_WEIGHT };

// summary = (the first row whose label is out of range or -1, the labels' total weight, the classes' total
// weight).
KERNEL(weigh_labels, {
    const dim *labels;
    const real *weight; // or none: all ones
    double *summary;
    dim rows, classes, ignored;
}) {
    double total = 0, classes = p->weight ? 0 : (double)p->classes;
    dim bad = -1;
    for (dim i = 0; i < p->rows && bad < 0; i++) {
        const dim label = p->labels[i];
        if (label == p->ignored) continue;
        if (label < 0 || label >= p->classes)
            bad = i;
        else
            total += p->weight ? p->weight[label] : 1;
    }
    for (dim j = 0; p->weight && j < p->classes; j++) classes += p->weight[j];
    p->summary[LABELS_FIRST_BAD] = (double)bad, p->summary[LABELS_WEIGHT] = total,
    p->summary[CLASSES_WEIGHT] = classes;
}

// A row's loss is -sum over classes of target * log p, where target = spread * weight, plus `own` at the
// label.
KERNEL(cross_entropy, {
    const real *logits, *weight;
    const dim *labels;
    const double *summary;
    real *grad;
    double *partials;
    dim rows, classes, block, ignored;
    double smoothing;
}) {
    const cross_entropy_args q = *p;
    real *exps = scratch; // whole vectors, so that reading them back need not wait for a masked store
    const double spread = q.smoothing / (double)q.classes, inverse = 1 / q.summary[LABELS_WEIGHT];
    double loss = 0;
    span s = block_of(task, q.block, q.summary[LABELS_FIRST_BAD] < 0 ? q.rows : 0);
    for (dim i = s.start; i < s.end; i++) {
        const real *x = q.logits + i * q.classes;
        real *grad = q.grad + i * q.classes;
        const dim label = q.labels[i];
        if (label == q.ignored) {
            memset(grad, 0, (size_t)q.classes * sizeof(real));
            continue;
        }
        const softmax_terms t = exponentiate(exps, x, q.classes, 1);
        const double own = (1 - q.smoothing) * (q.weight ? q.weight[label] : 1),
                     all = own + spread * q.summary[CLASSES_WEIGHT];
        const vec share = vset((real)(all * inverse) / t.sum);
        vec shortfall = vzero();
        FOR_VECTORS (j, n, 0, q.classes) {
            vec g = vload_n(exps + j, n) * share;
            if (spread != 0) {
                vec weight = q.weight ? vload_n(q.weight + j, n) : vset(1);
                shortfall += vfirst(weight * (vset(t.largest) - vload_n(x + j, n)), n, 0);
                g = vfma(weight, vset((real)(-spread * inverse)), g);
            }
            vstore_n(grad + j, g, n);
        }
        grad[label] -= (real)(own * inverse);
        loss += all * BY_DTYPE(logf, log)(t.sum) + own * ((double)t.largest - x[label]);
        if (spread != 0) loss += spread * vsum(shortfall);
    }
    q.partials[task] = loss * inverse;
}

// Sums KL(teacher || student) at the temperature; the gradient is that of T^2 times its mean.
KERNEL(kd_loss, {
    const real *student, *teacher;
    real *grad;
    double *partials;
    dim rows, classes, block;
    double temperature;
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
        vec gaps = vzero();
        FOR_VECTORS (j, n, 0, q.classes) {
            vec wanted = vload_n(target + j, n) * vset(1 / te.sum),
                given = vload_n(grad + j, n) * vset(1 / st.sum);
            vec gap =
                (vload_n(teacher + j, n) - vset(te.largest)) - (vload_n(student + j, n) - vset(st.largest));
            gaps += vselect(vless_equal(wanted, vzero()), vzero(), wanted * gap); // 0 log 0 = 0
            vstore_n(grad + j, (given - wanted) * vset((real)(q.temperature / (double)q.rows)), n);
        }
        loss += vsum(gaps) / q.temperature + log((double)st.sum / te.sum);
    }
    q.partials[task] = loss;
}
