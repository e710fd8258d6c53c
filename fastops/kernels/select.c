// Partitions rows around their kth element, after Floyd and Rivest, "Expected time bounds for selection"
// (1975). A sample gives two bounds that most likely enclose it, and one pass sets aside all that is outside.
#include "fastops/kernel.h"

#define MOST_SAMPLES 1024
#define RUN FO_REAL_BITS // elements, whose sides are the bits of a word
#define FEW_PLACES 24    // are sorted by insertion

// An element's rank and then its place, so that no two are equal. NaN comes last.
typedef BY_DTYPE(uint64_t, unsigned __int128) ranked;
typedef real_bits __attribute__((may_alias)) element_bits;

INLINE real_bits rank_at(const int INTEGERS, const element_bits *x, dim place) {
    const real_bits sign = (real_bits)1 << (FO_REAL_BITS - 1),
                    infinity = sign - ((real_bits)1 << MANTISSA_BITS);
    const real_bits bits = x[place], size = bits & ~sign, negative = 0 - (bits >> (FO_REAL_BITS - 1));
    return INTEGERS ? bits ^ sign
                    : (sign + ((size ^ negative) - negative)) | (0 - (real_bits)(size > infinity));
}

INLINE ranked ranked_at(const int INTEGERS, const element_bits *x, dim place) {
    return (ranked)rank_at(INTEGERS, x, place) << FO_REAL_BITS | (ranked)place;
}

// Whether an element comes before a bound. In halves, so that the compiler can take it in vectors.
INLINE real_bits is_before(real_bits rank, real_bits place, ranked bound) {
    const real_bits limit = (real_bits)(bound >> FO_REAL_BITS);
    return (rank < limit) | ((rank == limit) & (place < (real_bits)bound));
}

// Appends the places whose bits are set, and returns the new end.
INLINE dim *append_places(dim *to, const dim *places, real_bits chosen) {
    if (!~chosen)
        return memcpy(to, places, RUN * sizeof *to), to + RUN; // as most runs are, for a kth near an end
    for (; chosen; chosen &= chosen - 1) *to++ = places[__builtin_ctzll(chosen)];
    return to;
}

// The element that would be at `kth`. It reorders the others.
static ranked select_sample(ranked *samples, dim count, dim kth) {
    for (dim start = 0, end = count;;) {
        const ranked pivot = samples[kth];
        dim below = start;
        samples[kth] = samples[end - 1];
        for (dim i = start; i < end - 1; i++) {
            const ranked sample = samples[i];
            samples[i] = samples[below], samples[below] = sample, below += sample < pivot;
        }
        samples[end - 1] = samples[below], samples[below] = pivot;
        if (below == kth) return pivot;
        if (below < kth)
            start = below + 1;
        else
            end = below;
    }
}

// Puts the places y[s], or without HAS_PLACES all places, into three parts, and returns the one with `kth`.
INLINE span narrow(const int INTEGERS, const int HAS_PLACES, const element_bits *x, dim *y, dim *spare,
                   span s, dim kth) {
    const dim size = length(s), count = min_dim(size / 8, MOST_SAMPLES), stretch = size / count;
    ranked samples[MOST_SAMPLES];
    for (dim i = 0; i < count; i++) { // one of each stretch, at a place that no period of the data follows
        const dim at =
            s.start + i * stretch + (dim)(((uint64_t)i * 0x9e3779b97f4a7c15 >> 32) * (uint64_t)stretch >> 32);
        samples[i] = ranked_at(INTEGERS, x, HAS_PLACES ? y[at] : at);
    }
    const dim middle = (kth - s.start) * count / size;
    const dim margin = 1 + (dim)(3 * sqrt((double)((middle + 1) * (count - middle)) / (double)count));
    const ranked low = select_sample(samples, count, max_dim(middle - margin, 0)),
                 high = select_sample(samples, count, min_dim(middle + margin, count - 1));

    // The lower places go to the front of y, and those between the bounds wait in `spare`. The higher ones go
    // to the back of y, or of `spare` while y is still being read.
    dim *front = y + s.start, *waiting = spare, *const end = (HAS_PLACES ? spare : y) + size, *back = end;
    for (dim start = s.start; start < s.end; start += RUN) {
        const int run = (int)min_dim(RUN, s.end - start);
        dim places[RUN];
        real_bits below = 0, above = 0;
        for (int i = 0; i < run; i++) places[i] = HAS_PLACES ? y[start + i] : start + i;
        for (real_bits i = 0; i < (real_bits)run; i++) {
            const real_bits rank = HAS_PLACES ? rank_at(INTEGERS, x, places[i])
                                              : rank_at(INTEGERS, x + start, (dim)i),
                            place = HAS_PLACES ? (real_bits)places[i] : (real_bits)start + i;
            below |= is_before(rank, place, low + 1) << i, above |= (is_before(rank, place, high) ^ 1) << i;
        }
        front = append_places(front, places, below);
        waiting = append_places(waiting, places, ~(below | above) & ~(real_bits)0 >> (RUN - run));
        append_places(back -= __builtin_popcountll(above), places, above);
    }
    const dim lower = front - y, between = waiting - spare;
    memcpy(front, spare, (size_t)between * sizeof *y);
    if (HAS_PLACES) memcpy(front + between, back, (size_t)(end - back) * sizeof *y);
    return kth < lower             ? (span){s.start, lower}
           : kth < lower + between ? (span){lower, lower + between}
                                   : (span){lower + between, s.end};
}

INLINE void select_row(const int INTEGERS, const element_bits *x, dim *y, dim *spare, dim size, dim kth) {
    span s = narrow(INTEGERS, 0, x, y, spare, (span){0, size}, kth);
    while (length(s) > FEW_PLACES) s = narrow(INTEGERS, 1, x, y, spare, s, kth);
    for (dim i = s.start + 1; i < s.end; i++) {
        const dim place = y[i];
        dim at = i;
        for (; at > s.start && ranked_at(INTEGERS, x, y[at - 1]) > ranked_at(INTEGERS, x, place); at--)
            y[at] = y[at - 1];
        y[at] = place;
    }
}

// Of rows that are longer than FEW_PLACES. The scratch has a row of places.
KERNEL(select_places, {
    const item *x;
    dim *y;
    dim rows, length, row_block, kth, is_integer;
}) {
    const span rows = block_of(task, p->row_block, p->rows);
    for (dim row = rows.start, at = row * p->length; row < rows.end; row++, at += p->length) {
        if (FO_REAL_BITS == 64 && p->is_integer)
            select_row(1, (const element_bits *)p->x + at, p->y + at, scratch, p->length, p->kth);
        else
            select_row(0, (const element_bits *)p->x + at, p->y + at, scratch, p->length, p->kth);
    }
}
