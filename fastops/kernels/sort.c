// Sorts the rows of a dense matrix, by merging with bitonic networks; and searches a sorted row.
//
// Only floats are sorted. For an order, each element's key and place are packed into a positive double.
// Equal floats have equal bits here, so the result does not follow how the threads cut a row.
#include "fastops/kernel.h"

#include <stdlib.h>

#define SORT_VECTORS 4 // so many are merged at a time, which hides the networks' latency
#define SORT_CHUNK (SORT_VECTORS * LANES)

// Orders each lane against the one whose number differs by `partner`. The lane with `bit` takes the larger.
INLINE vec exchange_lanes(vec x, const int partner, const int bit) {
    vec numbers = vzero(), upper = vzero();
    FOR_UNROLLED (i, LANES) numbers[i] = (real)(i ^ partner), upper[i] = (real)(i & bit);
    const vec other = vpick(x, vlanes_of(numbers));
    return vselect(vless(vzero(), upper), vmax(x, other), vmin(x, other));
}

INLINE vec reversed_lanes(vec x) { return vpick(x, vlanes_of(vset(LANES - 1) - vlane_numbers())); }

// Finishes each group of 2 << top lanes, whose halves are bitonic and in order.
INLINE vec clean_lanes(vec x, const int top) {
    FOR_UNROLLED (level, top) x = exchange_lanes(x, 1 << (top - 1 - level), 1 << (top - 1 - level));
    return x;
}

INLINE vec sort_lanes(vec x) {
    FOR_UNROLLED (level, __builtin_ctz(LANES))
        x = clean_lanes(exchange_lanes(x, (2 << level) - 1, 1 << level), level);
    return x;
}

INLINE void order_pair(vec *low, vec *high) {
    const vec smaller = vmin(*low, *high);
    *high = vmax(*low, *high), *low = smaller;
}

// Both have N sorted vectors. Afterwards `low` has the smaller half.
INLINE void merge_vectors(const int N, vec *low, vec *high) {
    vec turned[SORT_VECTORS];
    FOR_UNROLLED (v, N) turned[v] = reversed_lanes(low[N - 1 - v]);
    FOR_UNROLLED (v, N) low[v] = turned[v], order_pair(low + v, high + v);
    FOR_UNROLLED (level, __builtin_ctz(N)) {
        const int gap = N >> (level + 1);
        FOR_UNROLLED (v, N) {
            if (!(v & gap)) order_pair(low + v, low + v + gap), order_pair(high + v, high + v + gap);
        }
    }
    FOR_UNROLLED (v, N)
        low[v] = clean_lanes(low[v], __builtin_ctz(LANES)),
        high[v] = clean_lanes(high[v], __builtin_ctz(LANES));
}

// Infinities fill up what lies beyond the `count` elements.
INLINE void load_chunk(const int N, vec *to, const real *x, dim count) {
    if (__builtin_expect(count >= N * LANES, 1)) {
        FOR_UNROLLED (v, N) to[v] = vload(x + v * LANES);
        return;
    }
    FOR_UNROLLED (v, N) {
        const dim n = count - v * LANES;
        to[v] = n > 0 ? vfirst(vload_n(x + v * LANES, n), n, INFINITY) : vset(INFINITY);
    }
}

INLINE void store_chunk(const int N, real *y, const vec *from, dim count) {
    FOR_UNROLLED (v, N) {
        if (count > v * LANES) vstore_n(y + v * LANES, from[v], count - v * LANES);
    }
}

// Up to N vectors. NaN becomes infinity, and -0 becomes 0.
INLINE void sort_chunk(const int N, real *y, const real *x, dim count) {
    vec chunk[SORT_VECTORS];
    load_chunk(N, chunk, x, count);
    FOR_UNROLLED (v, N) chunk[v] = sort_lanes(vif_nan(chunk[v], vset(INFINITY), chunk[v] + vzero()));
    if (N > 1)
        merge_vectors(1, chunk, chunk + 1), merge_vectors(1, chunk + 2, chunk + 3),
            merge_vectors(2, chunk, chunk + 2);
    store_chunk(N, y, chunk, count);
}

// The larger half of each merge is kept for the next, whose chunk comes from the run with the smaller head.
NOINLINE void merge_two(real *y, const real *a, dim a_count, const real *b, dim b_count) {
    vec low[SORT_VECTORS], high[SORT_VECTORS];
    load_chunk(SORT_VECTORS, high, a, a_count);
    for (dim i = SORT_CHUNK, j = 0, left = a_count + b_count; left > 0; left -= SORT_CHUNK, y += SORT_CHUNK) {
        const dim takes_a = i < a_count && j < b_count ? a[i] <= b[j] : i < a_count, mask = -takes_a;
        const uintptr_t from_a = (uintptr_t)a + i * sizeof(real), from_b = (uintptr_t)b + j * sizeof(real);
        // No branch, which would be guessed wrong half of the time.
        load_chunk(SORT_VECTORS, low, (const real *)((from_a & mask) | (from_b & ~mask)),
                   ((a_count - i) & mask) | ((b_count - j) & ~mask));
        i += SORT_CHUNK & mask, j += SORT_CHUNK & ~mask;
        merge_vectors(SORT_VECTORS, low, high);
        store_chunk(SORT_VECTORS, y, low, left);
    }
}

// Leaves the result in y, and uses `spare` on the way. Depth first, so that short runs stay in the cache.
static void sort_run(real *y, real *spare, const real *x, dim count) {
    if (count <= SORT_CHUNK) {
        sort_chunk(SORT_VECTORS, y, x, count);
        return;
    }
    const dim half = round_up(count / 2, SORT_CHUNK);
    sort_run(spare, y, x, half), sort_run(spare + half, y + half, x + half, count - half);
    merge_two(y, spare, half, spare + half, count - half);
}

// How many of the first `count` merged elements come from a.
static dim share_of_first(const real *a, dim a_count, const real *b, dim b_count, dim count) {
    dim low = max_dim(count - b_count, 0), high = min_dim(count, a_count);
    while (low < high) {
        const dim middle = (low + high) / 2;
        if (a[middle] <= b[count - middle - 1])
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

// Each row is cut into 2^levels parts. In round 0 a task sorts one part, of a block of rows. In each later
// round it makes that part of a merge of twice as many. The rounds write to y and `spare` in turn.
KERNEL(sort, {
    const real *x;
    real *y, *spare;    // without levels, the spare is one row of scratch
    const dim *skipped; // if given, the rows to leave alone
    dim rows, length, row_block, levels;
}) {
    const dim parts = (dim)1 << p->levels, tasks = ceil_div(p->rows, p->row_block) * parts;
    const dim round = task / tasks, part = task % parts, size = p->length;
    const span rows = block_of(task % tasks / parts, p->row_block, p->rows), own = part_of(part, parts, size);
    real *const to = (p->levels - round) % 2 ? p->spare : p->y, *const from = to == p->y ? p->spare : p->y;
    for (dim row = rows.start, at = row * size; row < rows.end; row++, at += size) {
        if (p->skipped && p->skipped[row]) continue;
        if (size <= LANES && !p->levels) {
            sort_chunk(1, to + at, p->x + at, size);
        } else if (round == 0) {
            real *spare = p->levels ? from + at + own.start : scratch;
            sort_run(to + at + own.start, spare, p->x + at + own.start, length(own));
        } else {
            const span first = part_of(part >> round << 1, parts >> (round - 1), size),
                       second = part_of((part >> round << 1) + 1, parts >> (round - 1), size);
            const real *a = from + at + first.start, *b = from + at + second.start;
            const dim before = own.start - first.start, upto = own.end - first.start;
            const dim start = share_of_first(a, length(first), b, length(second), before),
                      end = share_of_first(a, length(first), b, length(second), upto);
            merge_two(to + at + own.start, a + start, end - start, b + before - start,
                      length(own) - (end - start));
        }
    }
}

// Gives a sorted row its NaNs back, at the end.
KERNEL(sort_nans, {
    const real *x;
    real *y;
    dim rows, length, row_block;
}) {
    const span rows = block_of(task, p->row_block, p->rows);
    for (dim row = rows.start; row < rows.end; row++) {
        const real *x = p->x + row * p->length;
        real *end = p->y + (row + 1) * p->length;
        if (end[-1] < INFINITY) continue;
        for (dim i = 0; i < p->length; i++) {
            if (isnan(x[i])) *--end = NAN;
        }
    }
}

// Of float64 or int64 rows. A key is an element's rank less the row's least, without as many low bits as its
// place needs.
RECORD(ordering, {
    const item *x;
    dim *frames;  // (rows, 2): that least rank; and how many bits were dropped, or 0 if they all were zeros
    dim *counted; // for each row: whether its integers were so close that counting has sorted them
    dim *y;
    dim rows, length, row_block, is_integer;
    dim gives_values; // of integers, and not their places
});

#define KEY_BITS 61
#define LOWEST_KEY ((uint64_t)1 << 52) // the bits of the smallest normal double
typedef uint64_t __attribute__((may_alias)) key_bits;

// Rises with the element, and is highest for NaN.
INLINE uint64_t rank_of(uint64_t bits, dim is_integer) {
    const uint64_t sign = (uint64_t)1 << 63, infinity = (uint64_t)0x7ff << 52, size = bits & ~sign;
    const uint64_t of_float = size > infinity ? sign + infinity + (LOWEST_KEY >> 1)
                              : bits & sign   ? sign - size
                                              : sign + size;
    return is_integer ? bits ^ sign : of_float;
}

INLINE int bit_length(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

static void sort_by_counting(key_bits *restrict y, key_bits *restrict counts, const key_bits *restrict x,
                             dim length, uint64_t least, dim range) {
    for (dim i = 0; i < range; i++) counts[i] = 0;
    for (dim i = 0; i < length;
         i++) { // another thread of the user's may have changed x since its range was found
        const uint64_t place = x[i] - least;
        counts[place < (uint64_t)range ? place : 0]++;
    }
    for (dim i = 0; i < range; y += counts[i++]) {
        for (uint64_t j = 0; j < counts[i]; j++) y[j] = least + (uint64_t)i;
    }
}

KERNEL(sort_keys, {
    ordering o;
    real *keys;
}) {
    if (FO_REAL_BITS == 32) return;
    const ordering o = p->o;
    const span rows = block_of(task, o.row_block, o.rows);
    const int place_bits = bit_length((uint64_t)o.length - 1);
    for (dim row = rows.start; row < rows.end; row++) {
        const key_bits *restrict x = (const key_bits *)o.x + row * o.length;
        key_bits *restrict keys = (key_bits *)p->keys + row * o.length;
        uint64_t least = UINT64_MAX, most = 0, used = 0;
        for (dim i = 0; i < o.length; i++) {
            const uint64_t rank = rank_of(x[i], o.is_integer);
            least = rank < least ? rank : least, most = rank > most ? rank : most, used |= rank;
        }
        o.counted[row] = o.gives_values && most - least < (uint64_t)o.length / 2;
        if (o.counted[row]) {
            sort_by_counting((key_bits *)o.y + row * o.length, keys, x, o.length, rank_of(least, 1),
                             (dim)(most - least) + 1);
            continue;
        }
        const dim dropped = max_dim(bit_length(most - least) + place_bits - KEY_BITS, 0);
        for (dim i = 0; i < o.length; i++)
            keys[i] =
                LOWEST_KEY + ((rank_of(x[i], o.is_integer) - least) >> dropped << place_bits | (uint64_t)i);
        o.frames[2 * row] = (dim)least;
        o.frames[2 * row + 1] = used & (((uint64_t)1 << dropped) - 1) ? dropped : 0;
    }
}

static int compare_keys(const void *a, const void *b) {
    const uint64_t first = *(const key_bits *)a, second = *(const key_bits *)b;
    return (first > second) - (first < second);
}

// The places in the sorted keys. Where those tie, the dropped bits decide.
KERNEL(sorted_places, {
    ordering o;
    const real *keys;
}) {
    if (FO_REAL_BITS == 32) return;
    const ordering o = p->o;
    const span rows = block_of(task, o.row_block, o.rows);
    const int place_bits = bit_length((uint64_t)o.length - 1);
    const uint64_t place_mask = ((uint64_t)1 << place_bits) - 1;
    for (dim row = rows.start; row < rows.end; row++) {
        if (o.counted[row]) continue;
        const key_bits *x = (const key_bits *)o.x + row * o.length,
                       *keys = (const key_bits *)p->keys + row * o.length;
        const uint64_t least = (uint64_t)o.frames[2 * row],
                       dropped_mask = ((uint64_t)1 << o.frames[2 * row + 1]) - 1;
        key_bits *y = (key_bits *)o.y + row * o.length;
        for (dim i = 0; i < o.length; i++) y[i] = keys[i] & place_mask;
        for (dim start = 0, end; dropped_mask && start < o.length; start = end) {
            for (end = start + 1; end < o.length && (keys[end] ^ keys[start]) <= place_mask;) end++;
            if (end - start == 1) continue;
            int is_sorted = 1;
            for (dim i = start; i < end; i++) {
                y[i] |= ((rank_of(x[y[i]], o.is_integer) - least) & dropped_mask) << place_bits;
                is_sorted &= i == start || y[i - 1] < y[i];
            }
            if (!is_sorted) qsort(y + start, (size_t)(end - start), sizeof *y, compare_keys);
            for (dim i = start; i < end; i++) y[i] &= place_mask;
        }
        for (dim i = 0; o.gives_values && i < o.length; i++) y[i] = x[y[i]];
    }
}

#define SEARCHES 8 // at a time, whose loads overlap

// Whether an element lies before a value. NaN comes last.
INLINE int lies_before(const int INTEGERS, const int RIGHT, const item *element, const item *value) {
    if (INTEGERS) {
        const dim a = (dim) * (const key_bits *)element, b = (dim) * (const key_bits *)value;
        return RIGHT ? a <= b : a < b;
    }
    return RIGHT ? (*element <= *value) | (*value != *value) : !(*element >= *value) & (*element == *element);
}

INLINE void search_block(const int INTEGERS, const int RIGHT, const item *sorted, dim size, const item *x,
                         dim *y, span s) {
    for (dim start = s.start; start < s.end; start += SEARCHES) {
        dim low[SEARCHES] = {0};
        item values[SEARCHES];
        FOR_UNROLLED (v, SEARCHES) memcpy(values + v, x + min_dim(start + v, s.end - 1), sizeof(item));
        for (dim left = size; left > 0; left -= max_dim(left / 2, 1)) {
            const dim half = max_dim(left / 2, 1);
            FOR_UNROLLED (v, SEARCHES)
                low[v] += half & -(dim)lies_before(INTEGERS, RIGHT, sorted + low[v] + half - 1, values + v);
        }
        for (dim v = 0; v < min_dim(SEARCHES, s.end - start); v++) y[start + v] = low[v];
    }
}

// y = how many elements of `sorted` lie before each of x. On the `right`, equal ones count too.
KERNEL(search, {
    const item *sorted, *x;
    dim *y;
    dim length, size, block, right, is_integer;
}) {
    const span s = block_of(task, p->block, p->size);
    if (FO_REAL_BITS == 64 && p->is_integer)
        search_block(1, p->right != 0, p->sorted, p->length, p->x, p->y, s);
    else if (p->right)
        search_block(0, 1, p->sorted, p->length, p->x, p->y, s);
    else
        search_block(0, 0, p->sorted, p->length, p->x, p->y, s);
}
