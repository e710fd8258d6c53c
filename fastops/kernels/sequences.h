// A ragged batch has all sequences' rows back to back. Sequence i has those from offsets[i] to offsets[i +
// 1].
#ifndef FASTOPS_SEQUENCES_H
#define FASTOPS_SEQUENCES_H

#include "fastops/kernel.h"

// The sequence that a row belongs to.
INLINE dim sequence_at(const dim *offsets, dim sequences, dim row) {
    dim low = 0;
    for (dim high = sequences; high - low > 1;) {
        const dim middle = (low + high) / 2;
        *(offsets[middle] <= row ? &low : &high) = middle;
    }
    return low;
}

#endif
