// Reads part of a file, and sums it while it is still in the cache.
#ifndef FASTOPS_READING_H
#define FASTOPS_READING_H

#include <stddef.h>
#include <stdint.h>

#define FO_TRUNCATED (-1)

// Reads `count` bytes from `start` on. Without a `target` they are dropped. A `checksum` goes on over them.
// Returns 0, FO_TRUNCATED or an errno. system.h says what `file` is.
int fo_read(intptr_t file, int64_t start, size_t count, void *target, uint32_t *checksum, int threads);

#endif
