// Memory for results and arenas: aligned to a cache line, and reused so that a steady step takes no page
// faults.
#ifndef FASTOPS_MEMORY_H
#define FASTOPS_MEMORY_H

#include <stddef.h>

// The caller holds the GIL, which guards the cache of freed blocks.
void *fo_allocate(size_t bytes);
void *fo_reallocate(void *block, size_t bytes);
void fo_release(void *block);

#endif
