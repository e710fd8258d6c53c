// Any chain of elementwise operations in one pass over memory: a short program runs on one chunk at a time,
// and its intermediate results stay in L1. fastops/_plan/maps.py writes the programs.
#include "operations.h"
#include "pack.h"

#define MAP_UNIT (BUNCH * LANES) // a step's loop has no remainder: it runs on multiples of this

// The numbers y, a, b and c are places: the inputs, the outputs, the constants and then the registers.
typedef struct {
    dim operation, y, a, b, c;
    dim streaming; // y is an output far larger than the cache, and no later step reads it
    double alpha, threshold;
} map_step;

// Element i of the chunk is at[i & mask]. A single number has mask 0, and is repeated MAP_UNIT times.
typedef struct {
    real *at;
    dim mask;
} map_place;

INLINE void put(real *y, vec value, int streaming) {
    if (streaming)
        vstream(y, value);
    else
        vstore(y, value);
}

#define MAP_OPERAND(place, v) vload((place).at + (i & (place).mask) + (v) * LANES)
#define MAP_CASE(name, turn, value)                                                                          \
    case OPERATION_##name:                                                                                   \
        for (dim i = 0; i < count; i += turn * LANES) {                                                      \
            const settings s = read_settings(alpha, threshold);                                              \
            FOR_UNROLLED (v, turn) {                                                                         \
                const vec a = MAP_OPERAND(first, v), b = MAP_OPERAND(second, v), c = MAP_OPERAND(third, v);  \
                (void)s, (void)b, (void)c;                                                                   \
                put(y + i + v * LANES, value, streaming);                                                    \
            }                                                                                                \
        }                                                                                                    \
        break;

#define BUNCHED_CASE(name, in_place)                                                                         \
    case OPERATION_##name:                                                                                   \
        for (dim i = 0; i < count; i += MAP_UNIT) {                                                          \
            EACH(x[v] = MAP_OPERAND(first, v));                                                              \
            in_place;                                                                                        \
            EACH(put(y + i + v * LANES, x[v], streaming));                                                   \
        }                                                                                                    \
        break;

NOINLINE void run_step(const map_step *step, const map_place *places, dim count, int whole) {
    const map_place first = places[step->a], second = places[step->b], third = places[step->c];
    const double alpha = step->alpha, threshold = step->threshold;
    real *y = places[step->y].at;
    const int N = BUNCH, streaming = step->streaming && whole && (uintptr_t)y % VECTOR_BYTES == 0;
    vec x[BUNCH], decay[BUNCH];
    switch (step->operation) {
        REAL_OPERATIONS(MAP_CASE)
        WIDE_OPERATIONS(MAP_CASE)
        BUNCHED_CASE(softplus, vsoftplus_each(N, x))
        BUNCHED_CASE(gelu, vgelu_each(N, 0, x))
        BUNCHED_CASE(gelu_slope, vgelu_each(N, 1, x))
    case OPERATION_softplus_grad:
        for (dim i = 0; i < count; i += MAP_UNIT) {
            EACH((x[v] = MAP_OPERAND(first, v), decay[v] = vnegative_abs(x[v])));
            vexp_each(N, decay);
            EACH(x[v] = MAP_OPERAND(second, v) * vsigmoid_of(x[v], decay[v]));
            EACH(put(y + i + v * LANES, vchained(MAP_OPERAND(second, v), x[v]), streaming));
        }
    }
}

// Copies elements [start, start + count) of a strided input to `to`, and may write one vector more.
// `axes` holds (size, stride) for each axis, fastest first.
static void gather_chunk(real *to, const real *x, const dim *axes, dim rank, dim start, dim count) {
    const dim columns = axes[0], stride = axes[1];
    dim index[64], column = start % columns, offset = 0;
    for (dim axis = 1, rest = start / columns; axis < rank; rest /= axes[2 * axis++]) {
        index[axis] = rest % axes[2 * axis];
        offset += index[axis] * axes[2 * axis + 1];
    }
    for (dim length; count > 0; to += length, count -= length, column = 0) {
        if (rank > 1 && columns <= LANES && (stride == 0 || stride == 1) && !column) {
            // Short rows take one store each. The last along their axis is left to the code below.
            const dim step = axes[3], rows = axes[2] - 1 - index[1];
            dim row = 0;
            for (; row < rows && count > columns; row++, offset += step, to += columns, count -= columns)
                vstore(to, stride ? vload_n(x + offset, columns) : vset(x[offset]));
            index[1] += row;
        }
        const real *from = x + offset + column * stride;
        length = min_dim(columns - column, count);
        if (stride == 1) {
            FOR_VECTORS (j, n, 0, length) vstore(to + j, vload_n(from + j, n));
        } else if (stride == 0) {
            const vec same = vset(*from);
            for (dim j = 0; j < length; j += LANES) vstore(to + j, same);
        } else {
            for (dim j = 0; j < length; j++) to[j] = from[j * stride];
        }
        for (dim axis = 1; axis < rank; index[axis++] = 0) {
            offset += axes[2 * axis + 1];
            if (++index[axis] < axes[2 * axis]) break;
            offset -= axes[2 * axis] * axes[2 * axis + 1];
        }
    }
}

INLINE map_place repeated(real *to, const real *number) {
    FOR_UNROLLED (v, BUNCH) vstore(to + v * LANES, vset(*number));
    return (map_place){to, 0};
}

NOINLINE void store_bools(uint8_t *restrict y, const real *restrict x, dim count) {
    for (dim i = 0; i < count; i++) y[i] = (uint8_t)(int32_t)x[i];
}

// The outputs are dense and alike. A lone output may be a dense input, if only the last step writes it.
KERNEL(map, {
    const item *x[24];
    item *y[10];
    const dim *layouts; // for each input its rank, and then its axes; a single number has rank 0
    const real *constants;
    const map_step *steps;
    dim inputs, outputs, constant_count, registers, step_count;
    dim size, block, chunk;
    dim room;           // of each place in the scratch
    dim longest_period; // by which that exceeds a chunk, for inputs that repeat
    dim streaming;      // some step is
    dim bools;          // a bit for each output that is stored as NumPy's bools
}) {
    const dim first_constant = p->inputs + p->outputs, first_register = first_constant + p->constant_count;
    const dim room = p->room;
    map_place *places = carve(&scratch, first_register + p->registers, sizeof(map_place));
    real *const own = scratch;
    for (dim k = first_constant; k < first_register + p->registers; k++) {
        places[k] = k < first_register ? repeated(own + k * room, p->constants + (k - first_constant))
                                       : (map_place){own + k * room, -1};
    }
    const span s = block_of(task, p->block, p->size);
    // A long pass first goes up to where its stores are aligned.
    const dim lead = s.end - s.start < 4096 || p->bools
                         ? 0
                         : -(uintptr_t)(p->y[0] + s.start) % VECTOR_BYTES / sizeof(real);
    for (dim start = s.start, count, was_whole = 0; start < s.end; start += count) {
        count = start == s.start && lead ? lead : min_dim(p->chunk, s.end - start);
        if (count > MAP_UNIT) count -= count % MAP_UNIT;
        const int whole = count % MAP_UNIT == 0; // else all goes through the scratch
        const dim *layout = p->layouts;
        for (dim k = 0; k < p->inputs; k++, layout += 1 + 2 * layout[0]) {
            if (layout[0] == 0) {
                if (start == s.start) places[k] = repeated(own + k * room, p->x[k]);
            } else if (whole && layout[0] == 1 && layout[2] == 1) {
                places[k] = (map_place){(real *)p->x[k] + start, -1};
            } else if (whole && layout[0] == 2 && layout[4] == 0 && layout[1] <= p->longest_period) {
                if (!was_whole) // a row that repeats is gathered once, and each chunk starts somewhere in it
                    gather_chunk(own + k * room, p->x[k], layout + 1, 2, 0,
                                 min_dim(p->chunk + layout[1], p->size));
                places[k] = (map_place){own + k * room + start % layout[1], -1};
            } else {
                places[k] = (map_place){own + k * room, -1};
                if (!whole)
                    repeated(places[k].at, &(real){1}); // stale bits could send idle lanes down slow paths
                gather_chunk(places[k].at, p->x[k], layout + 1, layout[0], start, count);
            }
        }
        was_whole = whole;
        const dim buffered = whole ? p->bools : -1;
        for (dim k = 0, at = p->inputs; k < p->outputs; k++, at++)
            places[at] = (map_place){buffered >> k & 1 ? own + at * room : p->y[k] + start, -1};
        for (dim i = 0; i < p->step_count; i++)
            run_step(p->steps + i, places, round_up(count, MAP_UNIT), whole);
        for (dim k = 0; buffered && k < p->outputs; k++) {
            if (p->bools >> k & 1)
                store_bools((uint8_t *)p->y[k] + start, places[p->inputs + k].at, count);
            else if (!whole)
                copy_run(p->y[k] + start, places[p->inputs + k].at, count);
        }
    }
    if (p->streaming) vstream_done();
}

// An epilogue on its own: y = finish(x), or finish(0) without x.
KERNEL(combine, {
    const real *x;
    item *y; // int64 only for zeros
    dim size, block;
    double low, high; // unless they are equal, x is first clipped to these
    epilogue post;
}) {
    const combine_args q = *p;
    span s = block_of(task, q.block, q.size);
    FOR_VECTORS (i, n, s.start, s.end) {
        vec x = q.x ? vload_n(q.x + i, n) : vzero();
        if (q.low != q.high) x = vmin(vset((real)q.high), vmax(vset((real)q.low), x));
        vstore_n(q.y + i, finish(&q.post, x, i, 0, n), n);
    }
}
