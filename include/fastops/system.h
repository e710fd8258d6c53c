// All that the C code needs of Linux, macOS or Windows. fastops/_support/system.py is the same for Python.
#ifndef FASTOPS_SYSTEM_H
#define FASTOPS_SYSTEM_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define FO_EXPORTED __declspec(dllexport)
#else
#define FO_EXPORTED __attribute__((visibility("default")))
#endif

// Both take whole pages. The second returns whether the system can take them back, and their contents go.
void fo_prefer_huge_pages(void *start, size_t bytes);
int fo_offer_pages(void *start, size_t bytes);

// `file` is a descriptor, or on Windows a handle. Returns the bytes read, 0 at the end, or an errno negated.
int64_t fo_read_at(intptr_t file, void *target, size_t count, int64_t start);

double fo_now(void); // seconds
void fo_yield(void);
void fo_at_fork(void (*before)(void), void (*in_child)(void));

// Writes the numbers of the CPUs that this thread may run on. Returns their count, or 0 if that is unknown.
#define FO_MAX_CPUS 1024
int fo_affinity(int cpus[FO_MAX_CPUS]);

// A number from macOS's sysctl; 0 if it has none of that name, and on other systems.
int64_t fo_sysctl(const char *name);

// Only the system may ask an Arm core what it has.
typedef enum { FO_ARM_CRC32, FO_ARM_DOT, FO_ARM_I8MM, FO_ARM_BF16 } fo_arm_feature;
int fo_arm_has(fo_arm_feature feature);
int fo_arm_is_apple(void);

#endif
