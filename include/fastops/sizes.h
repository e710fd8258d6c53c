// The arithmetic that a program does on its arguments' sizes before it runs, and the placing of its
// temporaries.
#ifndef FASTOPS_SIZES_H
#define FASTOPS_SIZES_H

#include <stdint.h>

typedef union {
    int64_t whole;
    double real;
} fo_number;

// An operation on the registers a, b and c. Its result goes to the next register that has none.
typedef struct {
    int32_t operation, a, b, c;
} fo_step;

// The names of the operations in the order of their numbers, with spaces between them.
extern const char fo_operation_names[];

// Hands out the lowest offset that is free. `gaps` needs room for one more than the blocks in use.
typedef struct {
    int64_t start, end;
} fo_gap;
typedef struct {
    fo_gap *gaps; // by their starts
    int64_t count, size;
} fo_arena;

fo_arena fo_empty_arena(fo_gap *gaps);
int64_t fo_place(fo_arena *, int64_t bytes); // -1 if it would end beyond 2^62
void fo_vacate(fo_arena *, int64_t offset, int64_t bytes);

// Fills the registers from `first` on. Returns 0 as soon as a requirement fails or a result overflows.
int fo_calculate(const fo_step *steps, int64_t count, fo_number *registers, int64_t first, fo_arena *);

#endif
