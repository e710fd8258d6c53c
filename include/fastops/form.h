// The product descriptor: what the micro-kernel's operands are made of, and how it multiplies them.
//
// A `word` is one lane of an operand. In the plain form it is a number. In a narrow form, which
// FO_FORM_HEADER names, it holds two bfloat16 or int16, or four int8, that are steps of a sum. Either way a
// word is as wide as a `real`, and moves like one, so the loops around the tile do not know the difference. A
// form defines:
//
//   WORD_STEPS                   the steps of a sum in a word
//   GROUP_WORDS                  the neighbouring words that the tile takes at once; they divide every depth
//   vproducts(a, b, sum)         adds the products of GROUP_WORDS vectors of each operand
//   TILE_ROWS_1..4               anew, if it needs more registers than a multiply-add
//
// Integer sums are int32 in a `vec`'s bits. For int8, A's bytes count from LOWEST_BYTE, and B's are signed.
// bfloat16 adds its packers, vround_neighbours and vround_pairs. One that TAKES_SQUARES adds vsquare_products
// and what forms/neon_squares.h has.
#ifndef FASTOPS_FORM_H
#define FASTOPS_FORM_H

#include "fastops/simd/vec.h"

typedef real word;

#ifdef FO_FORM_HEADER
// Keeps the compiler from reordering integer sums, which would spill a tile's registers.
INLINE vec in_vector(vec x) {
#ifdef __AVX2__
    __asm__("" : "+v"(x));
#endif
    return x;
}

// Adds int32 in place. Left to itself, the compiler makes a third of the sums elsewhere and copies them back.
INLINE vec vadd_to(vec sum, vec x) {
#ifdef __AVX2__
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(x));
    return sum;
#else
    return (vec)((vbits)sum + (vbits)x);
#endif
}

#include FO_FORM_HEADER
#else
#define WORD_STEPS 1
#define GROUP_WORDS 1
INLINE vec vproducts(const vec *a, const vec *b, vec sum) { return vaccumulate(*a, *b, sum); }
#endif

#ifndef TAKES_SQUARES
#define TAKES_SQUARES 0
#endif
#ifndef IS_INT16
#define IS_INT16 0
#endif
// Adding this rounds a small number to an integer, whose low bits are then the sum's own.
#define ROUNDER 0x1.8p23f
#define QUANTISED (WORD_STEPS == 4)
#define TAKES_PAIRS (WIDE_LANES && WORD_STEPS == 1) // of words; see tile.h

#endif
