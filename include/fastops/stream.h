// Primitives, pipelines and the threads that run them.
#ifndef FASTOPS_STREAM_H
#define FASTOPS_STREAM_H

#include "fastops/table.h"
#include "fastops/team.h"

#define FO_MAX_WORDS 56
#define FO_MAX_THREADS 1024
// This slot holds the address of three words: the number of the check that failed or 0, a position and a
// value.
#define FO_FAULT_SLOT 2

// A kernel with fixed arguments. Argument i is `word[i] + slots[slot[i]]`. Slot 0 holds zero, so
// numbers and fixed addresses use it; the other slots hold the addresses that are bound at each call.
// The last word is the scratch of thread 0, and each further thread's lies `scratch_stride` bytes on.
typedef struct {
    fo_task_fn run;
    int64_t tasks, scratch_stride, words;
    int64_t ends_wave; // the next primitive must wait until this one, and all before it, are done
    int64_t word[FO_MAX_WORDS];
    int32_t slot[FO_MAX_WORDS];
} fo_primitive;

// Runs the primitives in order on at most `threads` threads. With `seconds`, adds each one's time to it.
// It stops after the wave in which a check fails.
void fo_run(const fo_primitive *pipeline, int64_t count, const int64_t *slots, int threads, fo_pace *pace,
            double *seconds);

#endif
