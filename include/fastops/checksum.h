// CRC-32C (Castagnoli), for files and for the guards of arrays.
#ifndef FASTOPS_CHECKSUM_H
#define FASTOPS_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

// Call it once, before any checksum.
void fo_checksum_init(void);

// That of some earlier bytes, whose checksum is `earlier`, followed by these. No bytes have the checksum 0.
uint32_t fo_checksum(uint32_t earlier, const void *bytes, size_t count);

// That of two runs of bytes, one after the other, from the checksum of each.
uint32_t fo_checksum_joined(uint32_t first, uint32_t second, size_t second_count);

#endif
