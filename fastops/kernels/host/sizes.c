// Each operation gives what Python's does; see fastops/_support/size.py. A division by zero gives 0, and a
// requirement then refuses the sizes if the result counts.
#include "fastops/sizes.h"

#include <math.h>
#include <string.h>

#define LINE 64
#define ARENA_END ((int64_t)1 << 62)

// clang-format off
#define OPERATIONS(X)                                                                                        \
    X(add) X(multiply) X(floor_divide) X(ceil_divide) X(least) X(most) X(less) X(less_equal) X(equal)        \
    X(not_equal) X(and) X(or) X(xor) X(shift) X(bit_length) X(select) X(to_real) X(floor) X(single)          \
    X(real_add) X(real_multiply) X(real_divide) X(real_power) X(real_sqrt) X(real_least) X(real_most)        \
    X(real_less) X(real_less_equal) X(real_equal) X(real_not_equal) X(two_singles) X(require) X(place)       \
    X(vacate) X(arena_size)
// clang-format on
#define NUMBER(name) DO_##name,
#define NAME(name) #name " "

enum { OPERATIONS(NUMBER) };
const char fo_operation_names[] = OPERATIONS(NAME);

fo_arena fo_empty_arena(fo_gap *gaps) {
    gaps[0] = (fo_gap){0, ARENA_END};
    return (fo_arena){gaps, 1, 0};
}

// An odd number of lines, so that equal arrays do not all fall into the same cache sets.
static int64_t room_for(int64_t bytes) { return (bytes + LINE - 1) / LINE * LINE | LINE; }

static void remove_gap(fo_arena *arena, int64_t at) {
    memmove(arena->gaps + at, arena->gaps + at + 1, (size_t)(--arena->count - at) * sizeof(fo_gap));
}

int64_t fo_place(fo_arena *arena, int64_t bytes) {
    if (bytes < 0 || bytes >= ARENA_END) return -1;
    const int64_t room = room_for(bytes);
    for (int64_t at = 0; at < arena->count; at++) {
        fo_gap *gap = arena->gaps + at;
        const int64_t start = gap->start, end = start + room;
        if (end > gap->end || end == ARENA_END) continue;
        if ((gap->start = end) == gap->end) remove_gap(arena, at);
        if (end > arena->size) arena->size = end;
        return start;
    }
    return -1;
}

void fo_vacate(fo_arena *arena, int64_t offset, int64_t bytes) {
    fo_gap *gaps = arena->gaps;
    const int64_t end = offset + room_for(bytes);
    int64_t at = 0;
    while (gaps[at].start < end) at++;
    const int joins_below = at > 0 && gaps[at - 1].end == offset, joins_above = gaps[at].start == end;
    if (joins_below) {
        gaps[at - 1].end = joins_above ? gaps[at].end : end;
        if (joins_above) remove_gap(arena, at);
    } else if (joins_above) {
        gaps[at].start = offset;
    } else {
        memmove(gaps + at + 1, gaps + at, (size_t)(arena->count++ - at) * sizeof(fo_gap));
        gaps[at] = (fo_gap){offset, end};
    }
}

// Rounded down or, with `up`, rounded up. Most CPUs divide 32 bits several times as fast as 64.
static int64_t quotient(int64_t a, int64_t b, int up) {
    if (b == 0) return 0;
    const int64_t q = (uint64_t)(a | b) >> 32 ? a / b : (uint32_t)a / (uint32_t)b;
    if (q * b == a) return q;
    return q + up - ((a < 0) != (b < 0));
}

int fo_calculate(const fo_step *steps, int64_t count, fo_number *registers, int64_t first, fo_arena *arena) {
    fo_number *y = registers + first;
    for (const fo_step *step = steps; step < steps + count; step++, y++) {
        const fo_number a = registers[step->a], b = registers[step->b];
        // clang-format off
        switch (step->operation) {
        case DO_add: if (__builtin_add_overflow(a.whole, b.whole, &y->whole)) return 0; break;
        case DO_multiply: if (__builtin_mul_overflow(a.whole, b.whole, &y->whole)) return 0; break;
        case DO_floor_divide:
        case DO_ceil_divide:
            if (a.whole == INT64_MIN) return 0;
            y->whole = quotient(a.whole, b.whole, step->operation == DO_ceil_divide);
            break;
        case DO_least: y->whole = b.whole < a.whole ? b.whole : a.whole; break;
        case DO_most: y->whole = b.whole > a.whole ? b.whole : a.whole; break;
        case DO_less: y->whole = a.whole < b.whole; break;
        case DO_less_equal: y->whole = a.whole <= b.whole; break;
        case DO_equal: y->whole = a.whole == b.whole; break;
        case DO_not_equal: y->whole = a.whole != b.whole; break;
        case DO_and: y->whole = a.whole & b.whole; break;
        case DO_or: y->whole = a.whole | b.whole; break;
        case DO_xor: y->whole = a.whole ^ b.whole; break;
        case DO_shift:
            if ((uint64_t)b.whole > 62 || __builtin_mul_overflow(a.whole, (int64_t)1 << b.whole, &y->whole)) return 0;
            break;
        case DO_bit_length:
            y->whole = a.whole ? 64 - __builtin_clzll(a.whole < 0 ? -(uint64_t)a.whole : (uint64_t)a.whole) : 0;
            break;
        case DO_select: *y = a.whole ? b : registers[step->c]; break;
        case DO_to_real: // beyond 2^53, Python would compare and divide more exactly than a double can
            y->real = (double)a.whole;
            if (fabs(y->real) > 0x1p53) return 0;
            break;
        case DO_floor:
            if (!(fabs(a.real) < 0x1p62)) return 0;
            y->whole = (int64_t)a.real, y->whole -= (double)y->whole > a.real;
            break;
        case DO_single: y->real = (float)a.real; break;
        case DO_real_add: y->real = a.real + b.real; break;
        case DO_real_multiply: y->real = a.real * b.real; break;
        case DO_real_divide: y->real = b.real == 0 ? 0 : a.real / b.real; break;
        case DO_real_power: if (!isfinite(y->real = pow(a.real, b.real))) return 0; break;
        case DO_real_sqrt: if (!isfinite(y->real = sqrt(a.real))) return 0; break;
        case DO_real_least: *y = b.real < a.real ? b : a; break;
        case DO_real_most: *y = b.real > a.real ? b : a; break;
        case DO_real_less: y->whole = a.real < b.real; break;
        case DO_real_less_equal: y->whole = a.real <= b.real; break;
        case DO_real_equal: y->whole = a.real == b.real; break;
        case DO_real_not_equal: y->whole = a.real != b.real; break;
        case DO_two_singles: memcpy(y, (float[]){(float)a.real, (float)b.real}, sizeof *y); break;
        case DO_require: // a has the bits of b wherever c holds
            y->whole = 0;
            if (a.whole != b.whole && registers[step->c].whole) return 0;
            break;
        case DO_place: if ((y->whole = fo_place(arena, a.whole)) < 0) return 0; break;
        case DO_vacate: fo_vacate(arena, a.whole, b.whole), y->whole = 0; break;
        case DO_arena_size: y->whole = arena->size; break;
        }
        // clang-format on
    }
    return 1;
}
