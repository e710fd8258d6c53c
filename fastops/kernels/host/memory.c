#include "fastops/memory.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "fastops/system.h"

#define LINE 64
#define HUGE_PAGE ((uintptr_t)2 << 20)

// malloc hands large blocks back to the system, and the next step would fault their pages in again.
#ifdef FO_SANITIZE
#define CACHED_BYTES 0 // a cached block would hide its use after free
#else
#define CACHED_BYTES ((size_t)64 << 20)
#endif
#define SPARE_BYTES (4 * CACHED_BYTES)
#define CACHED_BLOCKS 16
#define SMALLEST_CACHED ((size_t)64 << 10)

// Stands just before each block.
typedef struct {
    void *origin;
    size_t bytes;
} header;

static header *cache[CACHED_BLOCKS]; // oldest first
static size_t cached_blocks, cached_bytes;

// One block beyond the cache's size, once a loop has freed two of its size in a row. The system may take its
// pages back at any time, and it goes when any other large block is needed.
static header *spare;
static size_t last_too_large;

// The whole huge pages of a block that is at least two long.
static void *first_page(void *block) { return (char *)block + -(uintptr_t)block % HUGE_PAGE; }
static size_t page_bytes(void *block, size_t bytes) {
    return (bytes - -(uintptr_t)block % HUGE_PAGE) / HUGE_PAGE * HUGE_PAGE;
}

static int keep_as_spare(header *h) {
    const int repeated = h->bytes == last_too_large;
    last_too_large = h->bytes;
    if (spare || !repeated || h->bytes > SPARE_BYTES) return 0;
    if (fo_offer_pages(first_page(h + 1), page_bytes(h + 1, h->bytes))) spare = h;
    return spare != NULL;
}

static header *uncache(size_t index) {
    header *h = cache[index];
    memmove(cache + index, cache + index + 1, (--cached_blocks - index) * sizeof *cache);
    cached_bytes -= h->bytes;
    return h;
}

// A block that may be cached has one of eight sizes for each doubling, so it serves results of similar sizes.
static size_t size_class(size_t bytes) {
    if (bytes < SMALLEST_CACHED || bytes > CACHED_BYTES) return bytes;
    const size_t step = (size_t)1 << (60 - __builtin_clzll(bytes));
    return (bytes + step - 1) / step * step;
}

void *fo_allocate(size_t bytes) {
    bytes = size_class(bytes);
    for (size_t i = cached_blocks; bytes >= SMALLEST_CACHED && i-- > 0;) {
        if (cache[i]->bytes == bytes) return uncache(i) + 1;
    }
    if (spare && bytes >= 2 * HUGE_PAGE) {
        header *h = spare;
        spare = NULL;
        if (h->bytes == bytes) return h + 1;
        free(h->origin);
    }
    char *origin = bytes < PTRDIFF_MAX / 2 ? malloc(bytes + sizeof(header) + LINE) : NULL;
    if (!origin) return NULL;
    char *block = origin + sizeof(header);
    block += -(uintptr_t)block % LINE;
    ((header *)block)[-1] = (header){origin, bytes};
    if (bytes >= 2 * HUGE_PAGE) fo_prefer_huge_pages(first_page(block), page_bytes(block, bytes));
    return block;
}

void fo_release(void *block) {
    if (!block) return;
    header *h = (header *)block - 1;
    if (h->bytes < SMALLEST_CACHED || h->bytes > CACHED_BYTES) {
        if (h->bytes < SMALLEST_CACHED || !keep_as_spare(h)) free(h->origin);
        return;
    }
    while (cached_blocks == CACHED_BLOCKS || cached_bytes + h->bytes > CACHED_BYTES) free(uncache(0)->origin);
    cache[cached_blocks++] = h, cached_bytes += h->bytes;
}

void *fo_reallocate(void *block, size_t bytes) {
    void *moved = fo_allocate(bytes);
    if (moved && block) {
        const size_t old = ((header *)block)[-1].bytes;
        memcpy(moved, block, old < bytes ? old : bytes);
        fo_release(block);
    }
    return moved;
}
