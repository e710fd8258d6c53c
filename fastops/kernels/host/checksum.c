// zlib's CRC is several times slower than reading a cached file, so this uses the CPU's instruction.
// A remainder is a polynomial whose x^0 is the highest bit.
#include "fastops/checksum.h"

#include <string.h>

#include "fastops/system.h"

#define POLYNOMIAL 0x82f63b78u
#define STREAMS 8       // the instruction takes three cycles, and some cores start three in each
#define FEWEST_WORDS 64 // of a stream, to repay the joining

static uint32_t of_byte[256];
static uint32_t past_bytes[64]; // x^(8 * 2^i)
static int has_instruction;

static uint32_t times_x(uint32_t a) { return a >> 1 ^ (-(a & 1) & POLYNOMIAL); }

static uint32_t times(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (int bit = 31; bit >= 0; bit--, b = times_x(b)) product ^= -(a >> bit & 1) & b;
    return product;
}

// The remainder once `count` zero bytes have followed.
static uint32_t shifted(uint32_t remainder, size_t count) {
    for (int i = 0; count; i++, count >>= 1)
        if (count & 1) remainder = times(remainder, past_bytes[i]);
    return remainder;
}

static uint32_t take_byte(uint32_t remainder, uint8_t byte) {
    return remainder >> 8 ^ of_byte[(uint8_t)remainder ^ byte];
}

// Assembly, since the intrinsics need flags that this baseline file must not have.
static inline uint64_t take_word(uint64_t remainder, const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
#if defined(__x86_64__)
    __asm__("crc32q %1, %0" : "+r"(remainder) : "rm"(word));
#elif defined(__aarch64__)
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %1" : "+r"(remainder) : "r"(word));
#endif
    return remainder;
}

#if defined(__x86_64__)
#include <cpuid.h>
static int finds_instruction(void) {
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && c & bit_SSE4_2;
}
#elif defined(__aarch64__)
static int finds_instruction(void) { return fo_arm_has(FO_ARM_CRC32); }
#else
static int finds_instruction(void) { return 0; }
#endif

void fo_checksum_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        of_byte[byte] = byte;
        for (int bit = 0; bit < 8; bit++) of_byte[byte] = times_x(of_byte[byte]);
    }
    past_bytes[0] = 1u << 31 >> 8;
    for (int i = 1; i < 64; i++) past_bytes[i] = times(past_bytes[i - 1], past_bytes[i - 1]);
    has_instruction = finds_instruction();
}

uint32_t fo_checksum(uint32_t earlier, const void *bytes, size_t count) {
    const uint8_t *at = bytes;
    uint32_t remainder = ~earlier;
    size_t words = count / 8 / STREAMS;
    if (has_instruction && words >= FEWEST_WORDS) {
        words -= words % 128 == 0 ? 8 : 0; // or the streams would share their sets of L1
        uint64_t each[STREAMS] = {remainder};
        for (size_t i = 0; i < words; i++)
            for (int s = 0; s < STREAMS; s++) each[s] = take_word(each[s], at + 8 * (s * words + i));
        uint32_t past_stream = shifted(1u << 31, 8 * words);
        remainder = (uint32_t)each[0];
        for (int s = 1; s < STREAMS; s++) remainder = times(remainder, past_stream) ^ (uint32_t)each[s];
        at += 8 * STREAMS * words, count -= 8 * STREAMS * words;
    }
    for (; has_instruction && count >= 8; at += 8, count -= 8) remainder = (uint32_t)take_word(remainder, at);
    for (; count; at++, count--) remainder = take_byte(remainder, *at);
    return ~remainder;
}

uint32_t fo_checksum_joined(uint32_t first, uint32_t second, size_t second_count) {
    return shifted(first, second_count) ^ second;
}
