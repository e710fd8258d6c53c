// Primitives, pipelines and the threads that run them.
#ifndef FASTOPS_STREAM_H
#define FASTOPS_STREAM_H

#include "fastops/pace.h"
#include "fastops/table.h"

#define FO_MAX_WORDS 60
#define FO_MAX_THREADS 1024
// This slot holds the address of three words: the number of the check that failed or 0, a position and a
// value.
#define FO_FAULT_SLOT 2

// A number that is `word + sizes[size]`. sizes[0] is zero, and the others follow from the arguments' shapes.
typedef struct {
    int64_t word;
    int32_t size;
    int32_t slot; // an address also adds `slots[slot]`, which is bound at each call; slots[0] is zero
} fo_argument;

// Control primitives cut a pipeline into stretches of kernels. The caller's thread runs them, between
// regions.
typedef enum { FO_KERNEL, FO_LOOP, FO_REPEAT, FO_CURSOR, FO_HOST } fo_kind;

// A kernel with its arguments. The last is the scratch of thread 0, and each further thread's lies
// `scratch_stride` bytes on.
typedef struct {
    int64_t kind;
    fo_task_fn run;
    fo_argument tasks, scratch_stride;
    fo_argument rounds; // each waits for the one before, and numbers its tasks on from that one's
    int64_t words;
    int64_t ends_wave; // the next primitive must wait until this one, and all before it, are done
    fo_argument arguments[FO_MAX_WORDS];
} fo_primitive;

typedef struct {
    double seconds;
    double skipped; // see fo_skipped
} fo_measure;

#define FO_POLL (-1) // the number with which an endless loop calls the host, for its signal handlers

// One run of a pipeline.
typedef struct {
    const fo_primitive *pipeline;
    int64_t count;
    const int64_t *slots, *sizes;
    int threads, most_threads; // that its work repays; and that the caller allows
    double cycles;             // the planner's guess at that work
    fo_pace *pace;
    // For control primitives: the slots that cursors move, and a function that returns 0 unless it fails.
    int64_t *cursors;
    int (*host)(void *context, int64_t number);
    void *context;
    fo_measure *measures; // if given, one for each primitive, to add to; each then runs by itself
    double *task_seconds; // if given, one for each task, in running order
} fo_job;

// Runs the primitives in order. It stops after the wave in which a check fails.
void fo_run(const fo_job *job);

// The same for a pipeline that has control primitives. `pace` then has an entry for each primitive.
void fo_run_controlled(const fo_job *job);

static inline int64_t fo_value(const fo_job *job, fo_argument x) {
    return x.word + job->sizes[x.size] + job->slots[x.slot];
}

#endif
