// Copying from the page cache is bound by one core, and so are a new array's page faults. So threads share a
// read.
#include "fastops/reading.h"

#include <errno.h>
#include <stdlib.h>

#include "fastops/checksum.h"
#include "fastops/system.h"
#include "fastops/team.h"

#define PIECE_BYTES (256 << 10) // it stays in L2
#define LEAST_SHARE (512 << 10) // bytes for which a thread is worth waking
#define MOST_SHARES 8

static int read_share(intptr_t file, int64_t start, size_t count, char *target, char *scratch,
                      uint32_t *checksum) {
    int error = 0;
    for (size_t done = 0; done < count && !error;) {
        char *piece = target ? target + done : scratch;
        const int64_t got =
            fo_read_at(file, piece, count - done < PIECE_BYTES ? count - done : PIECE_BYTES, start + done);
        if (got <= 0) {
            error = got == 0 ? FO_TRUNCATED : got == -EINTR ? 0 : (int)-got;
            continue;
        }
        if (checksum) *checksum = fo_checksum(*checksum, piece, got);
        done += got;
    }
    return error;
}

int fo_read(intptr_t file, int64_t start, size_t count, void *target, uint32_t *checksum, int threads) {
    size_t shares = threads < MOST_SHARES ? threads : MOST_SHARES;
    if (shares > count / LEAST_SHARE) shares = count / LEAST_SHARE;
    if (shares <= 1 && target) return read_share(file, start, count, target, NULL, checksum);
    if (shares == 0) shares = 1;
    // In a helper thread, malloc would reserve an arena of 64 MB.
    char *scratch = target ? NULL : malloc(shares * PIECE_BYTES);
    if (!target && !scratch) return ENOMEM;

    int errors[MOST_SHARES];
    uint32_t sums[MOST_SHARES] = {0};
    size_t edges[MOST_SHARES + 1];
    for (size_t s = 0; s <= shares; s++) edges[s] = s < shares ? count / shares * s & ~(size_t)63 : count;
#ifdef _OPENMP
#pragma omp parallel for num_threads(shares > 1 ? fo_team_region((int)shares, threads) : 1)
#endif
    for (size_t s = 0; s < shares; s++) {
        char *own = target ? (char *)target + edges[s] : NULL,
             *spare = target ? NULL : scratch + s * PIECE_BYTES;
        errors[s] = read_share(file, start + edges[s], edges[s + 1] - edges[s], own, spare,
                               checksum ? sums + s : NULL);
    }
    free(scratch);
    for (size_t s = 0; s < shares; s++) {
        if (errors[s]) return errors[s];
        if (checksum) *checksum = fo_checksum_joined(*checksum, sums[s], edges[s + 1] - edges[s]);
    }
    return 0;
}
