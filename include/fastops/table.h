// The kernel registry: one constant table for each instruction set and dtype, and one for each narrow form.
#ifndef FASTOPS_TABLE_H
#define FASTOPS_TABLE_H

#include <stddef.h>
#include <stdint.h>

// Runs one task of a primitive. `scratch` belongs to the calling thread until the task returns.
typedef void (*fo_task_fn)(const void *arguments, int64_t task, void *scratch);

// The multiply-adds with zero that this thread's tasks have left out, for profiles.
extern _Thread_local int64_t fo_skipped;

// A kernel, or (with no `run`) a record that kernels embed in their arguments, or a list of names.
typedef struct {
    const char *name;
    const char *fields; // the C declaration of the arguments; the planner fills them in by name
    size_t size;
    fo_task_fn run;
} fo_kernel;

typedef struct {
    int lanes;                    // elements in a vector
    int wide_lanes;               // see vec.h
    int takes_pairs, group_words; // see form.h
    int tile_vectors;             // the widest register tile, in vectors
    int tile_rows[4];             // rows of a tile that is 1, 2, 3 and 4 vectors wide
    int kernel_count;
    const fo_kernel *kernels;
} fo_table;

typedef struct {
    const char *name;
    int (*supported)(void); // by this CPU and this OS
    const fo_table *float32, *float64;
} fo_isa;

// The instruction sets that were built, best first.
extern const fo_isa fo_isas[];
extern const int fo_isa_count;

int fo_is_early_intel(void); // see Target in _plan/target.py

// Products of int8, int16 or bfloat16, for use beside one instruction set's float32 kernels.
typedef struct {
    const char *name, *isa, *precision;
    int (*supported)(void);
    int (*gains)(void); // over float32, on a CPU that supports it
    const fo_table *table;
} fo_form;

// The narrow forms that were built, best first, and then one without a name.
extern const fo_form fo_forms[];

#endif
