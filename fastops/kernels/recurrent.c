// The steps of an LSTM or a GRU, in one direction. A task takes its samples through all steps, so threads
// never wait for each other, and the state stays in the task's scratch. Where the samples are too few, tasks
// also divide the hidden units, and each step is a round. The products with the input, and the weights'
// gradients, are matrix products over all steps at once: see fastops/_ops/recurrent.py.
#include "pack.h"
#include "tile.h"

enum { LSTM, GRU };
// The blocks of `hidden` columns in a row of gates, and then the one that only `kept` has.
enum { LSTM_INPUT, LSTM_FORGET, LSTM_PROPOSAL, LSTM_OUTPUT, LSTM_CELL_BEFORE };
enum { GRU_RESET, GRU_UPDATE, GRU_PROPOSAL, GRU_RECURRENT_SUM };

RECORD(sequences, {
    const real *weights; // the recurrent ones, as (panels, depth, panel)
    dim kind, steps, samples, hidden;
    dim first_row, step_rows, sample_rows;
    dim fetch;             // the arrays over time are too large to be waiting in L2
    dim block, unit_block; // a task's samples, and its hidden units
    dim panel, chain;      // the terms that are summed in registers
});

typedef struct {
    span samples, units, rounds;
} portion;

// A task that has all units does the work of all rounds.
INLINE portion portion_of(const sequences *s, dim task, dim rounds) {
    const dim parts = ceil_div(s->hidden, s->unit_block), blocks = ceil_div(s->samples, s->block);
    return (portion){block_of(task / parts % blocks, s->block, s->samples),
                     block_of(task % parts, s->unit_block, s->hidden),
                     parts > 1 ? block_of(task / parts / blocks, 1, rounds) : (span){0, rounds}};
}

// The row of a sample at step t, in every array over time.
INLINE dim row_at(const sequences *s, dim t, dim sample) {
    return s->first_row + t * s->step_rows + sample * s->sample_rows;
}

INLINE dim gate_count(const sequences *s) { return s->kind == LSTM ? 4 : 3; }

// c = a @ weights for a task's rows, in its scratch.
static product open_recurrence(const sequences *s, void **scratch, dim rows, dim a_row, dim c_row) {
    dim *a_steps = carve(scratch, s->chain, sizeof(dim)), *a_rows = carve(scratch, s->block, sizeof(dim));
    dim *c_rows = carve(scratch, s->block, sizeof(dim));
    fill_offsets(a_steps, s->chain, 0, 1), fill_offsets(a_rows, rows, 0, a_row);
    fill_offsets(c_rows, rows, 0, c_row);
    product p = {.a_rows = a_rows, .a_steps = a_steps, .c_rows = c_rows, .rows = rows, .scale = 1};
    p.b_step = p.panel = s->panel, p.in_fours = p.c_is_near = 1;
    return p;
}

// A panel at a time, so that weights too large for the cache are drawn in once for all rows. It begins at a
// whole vector.
static void recur(const sequences *s, product *p, const real *a, dim depth, span columns, epilogue post) {
    pace_lookahead(&p->ahead, tile_steps(p->rows, depth, length(columns), s->panel));
    for (p->column = columns.start / LANES * LANES; p->column < columns.end; p->column += p->columns) {
        const dim lane = p->column % s->panel;
        p->columns = min_dim(s->panel - lane, columns.end - p->column);
        for (dim k = 0; k < depth; k += s->chain) {
            p->a = a + k, p->b = s->weights + (p->column - lane) * depth + k * s->panel + lane;
            p->depth = min_dim(s->chain, depth - k), p->post = partial_epilogue(post, p->c, k == 0, 1);
            multiply(p);
        }
    }
    p->ahead.count = p->ahead.lines = 0;
}

// Has the next product draw in the task's rows of an array over time, at step t.
static void look_at_step(const sequences *s, product *p, const real *array, dim width, dim t, span samples) {
    const dim row = row_at(s, t, samples.start);
    if (array && s->fetch) look_at(&p->ahead, array, row * width, p->rows, s->sample_rows * width, width, 1);
}

// Room for a task's rows of a state, in whole vectors. These units of it come from rows that lie `stride`
// apart, or are zeros.
static real *load_state(const sequences *s, void **scratch, const real *given, dim stride, span samples,
                        span units) {
    const dim pitch = round_up(s->hidden, LANES);
    real *state = carve(scratch, s->block * pitch, sizeof(real));
    if (given)
        copy_matrix(state + units.start, pitch, given + samples.start * stride + units.start, stride, 1,
                    length(samples), length(units), 1);
    else
        zero_run(state, length(samples) * pitch);
    return state;
}

static void store_state(const sequences *s, real *wanted, const real *state, span samples, span units) {
    if (!wanted) return;
    copy_matrix(wanted + samples.start * s->hidden + units.start, s->hidden, state + units.start,
                round_up(s->hidden, LANES), 1, length(samples), length(units), 0);
}

// Block `gate` of a row, at the n lanes from j on.
#define GATE(row, gate) vload_n((row) + (gate) * hidden + j, n)
#define SET_GATE(row, gate, value) vstore_n((row) + (gate) * hidden + j, value, n)

// The gates and the output take a loop each: one long chain for each vector would leave the core waiting.
INLINE void lstm_row(dim hidden, span units, const real *x, real *sums, real *cell, real *kept) {
    FOR_VECTORS (j, n, units.start, units.end) {
        const vec input = vsigmoid(GATE(x, LSTM_INPUT) + GATE(sums, LSTM_INPUT));
        const vec forget = vsigmoid(GATE(x, LSTM_FORGET) + GATE(sums, LSTM_FORGET));
        const vec proposal = vtanh(GATE(x, LSTM_PROPOSAL) + GATE(sums, LSTM_PROPOSAL));
        const vec before = vload(cell + j);
        vstore(cell + j, vfma(forget, before, input * proposal));
        if (!kept) continue;
        SET_GATE(kept, LSTM_INPUT, input), SET_GATE(kept, LSTM_FORGET, forget);
        SET_GATE(kept, LSTM_PROPOSAL, proposal), SET_GATE(kept, LSTM_CELL_BEFORE, before);
    }
}

INLINE void lstm_output(dim hidden, span units, const real *x, const real *sums, const real *cell, real *h,
                        real *kept) {
    FOR_VECTORS (j, n, units.start, units.end) {
        const vec output = vsigmoid(GATE(x, LSTM_OUTPUT) + GATE(sums, LSTM_OUTPUT));
        vstore(h + j, output * vtanh(vload(cell + j)));
        if (kept) SET_GATE(kept, LSTM_OUTPUT, output);
    }
}

INLINE void gru_row(dim hidden, span units, const real *x, const real *sums, real *h, real *kept) {
    FOR_VECTORS (j, n, units.start, units.end) {
        const vec reset = vsigmoid(GATE(x, GRU_RESET) + GATE(sums, GRU_RESET));
        const vec update = vsigmoid(GATE(x, GRU_UPDATE) + GATE(sums, GRU_UPDATE));
        const vec sum = GATE(sums, GRU_PROPOSAL), proposal = vtanh(vfma(reset, sum, GATE(x, GRU_PROPOSAL)));
        vstore(h + j, vfma(update, vload(h + j) - proposal, proposal));
        if (!kept) continue;
        SET_GATE(kept, GRU_RESET, reset), SET_GATE(kept, GRU_UPDATE, update);
        SET_GATE(kept, GRU_PROPOSAL, proposal), SET_GATE(kept, GRU_RECURRENT_SUM, sum);
    }
}

// x has the input's part of each gate. All but x and y may be absent, but last_cell carries the cell from
// round to round.
KERNEL(recurrence, {
    sequences s;
    const real *x, *bias, *first_h, *first_cell;
    real *y, *last_cell;
    real *h_before, *kept; // for the gradient
}) {
    const sequences *s = &p->s;
    const portion own = portion_of(s, task, s->steps);
    const span samples = own.samples, units = own.units;
    const dim rows = length(samples), hidden = s->hidden, pitch = round_up(hidden, LANES);
    const dim gates = gate_count(s) * hidden, done = own.rounds.start;
    product step = open_recurrence(s, &scratch, rows, pitch, gates);
    real *h = load_state(s, &scratch, done ? p->y + row_at(s, done - 1, 0) * hidden : p->first_h,
                         done ? s->sample_rows * hidden : hidden, samples, (span){0, hidden});
    real *cell = load_state(s, &scratch, done ? p->last_cell : p->first_cell, hidden, samples, units);
    real *sums = step.c = scratch;
    const dim run = length(units) == hidden ? gates : length(units); // of neighbouring columns
    for (dim t = own.rounds.start; t < own.rounds.end; t++) {
        look_at_step(s, &step, p->kept, gates + hidden, t, samples);
        look_at_step(s, &step, p->x, gates, t, samples);
        for (dim first = units.start; first + run <= gates; first += hidden)
            recur(s, &step, h, hidden, (span){first, first + run}, (epilogue){.bias = p->bias});
        for (dim i = 0; i < rows; i++) {
            const dim row = row_at(s, t, samples.start + i), at = row * hidden + units.start;
            const real *x = p->x + row * gates;
            real *kept = p->kept ? p->kept + row * (gates + hidden) : NULL, *state = h + i * pitch;
            if (p->h_before) copy_run(p->h_before + at, state + units.start, length(units));
            if (s->kind == LSTM) {
                lstm_row(hidden, units, x, sums + i * gates, cell + i * pitch, kept);
                lstm_output(hidden, units, x, sums + i * gates, cell + i * pitch, state, kept);
            } else {
                gru_row(hidden, units, x, sums + i * gates, state, kept);
            }
            copy_run(p->y + at, state + units.start, length(units));
        }
    }
    store_state(s, p->last_cell, cell, samples, units);
}

INLINE vec slope_of_sigmoid(vec y) { return vfma(-y, y, y); }
INLINE vec slope_of_tanh(vec y) { return vfma(-y, y, vset(1)); }

INLINE void lstm_row_grad(dim hidden, span units, const real *dy, const real *kept, const real *dh,
                          real *d_cell, real *d_sums) {
    FOR_VECTORS (j, n, units.start, units.end) {
        const vec input = GATE(kept, LSTM_INPUT), forget = GATE(kept, LSTM_FORGET);
        const vec proposal = GATE(kept, LSTM_PROPOSAL), output = GATE(kept, LSTM_OUTPUT);
        const vec before = GATE(kept, LSTM_CELL_BEFORE),
                  shown = vtanh(vfma(forget, before, input * proposal));
        const vec d = vload(dh + j) + vload_n(dy + j, n);
        const vec dc = vfma(d * output, slope_of_tanh(shown), vload(d_cell + j));
        vstore(d_cell + j, dc * forget);
        SET_GATE(d_sums, LSTM_INPUT, dc * proposal * slope_of_sigmoid(input));
        SET_GATE(d_sums, LSTM_FORGET, dc * before * slope_of_sigmoid(forget));
        SET_GATE(d_sums, LSTM_PROPOSAL, dc * input * slope_of_tanh(proposal));
        SET_GATE(d_sums, LSTM_OUTPUT, d * shown * slope_of_sigmoid(output));
    }
}

// Leaves in dh what passes the gates by.
INLINE void gru_row_grad(dim hidden, span units, const real *dy, const real *kept, const real *before,
                         real *dh, real *dx, real *d_sums) {
    FOR_VECTORS (j, n, units.start, units.end) {
        const vec reset = GATE(kept, GRU_RESET), update = GATE(kept, GRU_UPDATE);
        const vec proposal = GATE(kept, GRU_PROPOSAL), d = vload(dh + j) + vload_n(dy + j, n);
        const vec d_proposal = vfma(-d, update, d) * slope_of_tanh(proposal);
        const vec d_reset = d_proposal * GATE(kept, GRU_RECURRENT_SUM) * slope_of_sigmoid(reset);
        const vec d_update = d * (vload_n(before + j, n) - proposal) * slope_of_sigmoid(update);
        vstore(dh + j, d * update);
        SET_GATE(dx, GRU_RESET, d_reset), SET_GATE(d_sums, GRU_RESET, d_reset);
        SET_GATE(dx, GRU_UPDATE, d_update), SET_GATE(d_sums, GRU_UPDATE, d_update);
        SET_GATE(dx, GRU_PROPOSAL, d_proposal), SET_GATE(d_sums, GRU_PROPOSAL, d_proposal * reset);
    }
}

// dx is the gradient of the input's part of the gates, and d_sums that of the recurrent part. In an LSTM the
// two are the same, and it has no d_sums. d_first_h and d_first_cell carry the state from round to round.
KERNEL(recurrence_grad, {
    sequences s;
    const real *dy, *d_last_cell, *h_before, *kept;
    real *dx, *d_sums, *d_first_h, *d_first_cell;
}) {
    const sequences *s = &p->s;
    const portion own = portion_of(s, task, s->steps + 1); // the last round only makes d_first_h
    const span samples = own.samples, units = own.units;
    const dim rows = length(samples), hidden = s->hidden, pitch = round_up(hidden, LANES);
    const dim gates = gate_count(s) * hidden, sums_row = round_up(gates, LANES) | LANES,
              done = own.rounds.start;
    product step = open_recurrence(s, &scratch, rows, sums_row, pitch);
    real *dh = step.c = load_state(s, &scratch, done ? p->d_first_h : NULL, hidden, samples, units);
    real *d_cell = load_state(s, &scratch, done ? p->d_first_cell : p->d_last_cell, hidden, samples, units);
    real *d_sums = scratch, *all_d_sums = s->kind == LSTM ? p->dx : p->d_sums;
    for (dim i = 0; done && i < rows; i++)
        copy_run(d_sums + i * sums_row, all_d_sums + row_at(s, s->steps - done, samples.start + i) * gates,
                 gates);
    for (dim round = own.rounds.start; round < own.rounds.end; round++) {
        const dim t = s->steps - 1 - round;
        if (round && (t >= 0 || p->d_first_h)) {
            look_at_step(s, &step, p->dx, gates, t, samples);
            look_at_step(s, &step, p->dy, hidden, t, samples);
            look_at_step(s, &step, p->kept, gates + hidden, t, samples);
            recur(s, &step, d_sums, gates, units, (epilogue){.addend = s->kind == GRU ? dh : NULL});
        }
        for (dim i = 0; t >= 0 && i < rows; i++) {
            const dim row = row_at(s, t, samples.start + i);
            const real *dy = p->dy + row * hidden, *kept = p->kept + row * (gates + hidden);
            real *sums = d_sums + i * sums_row;
            if (s->kind == LSTM)
                lstm_row_grad(hidden, units, dy, kept, dh + i * pitch, d_cell + i * pitch, sums);
            else
                gru_row_grad(hidden, units, dy, kept, p->h_before + row * hidden, dh + i * pitch,
                             p->dx + row * gates, sums);
            for (dim first = units.start; first < gates; first += hidden)
                copy_run(all_d_sums + row * gates + first, sums + first, length(units));
        }
    }
    store_state(s, p->d_first_h, dh, samples, units), store_state(s, p->d_first_cell, d_cell, samples, units);
}
