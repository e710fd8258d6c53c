#define _GNU_SOURCE // for sched_getaffinity
#include "fastops/system.h"

#include <errno.h>

#ifdef _WIN32
#undef _WIN32_WINNT
#define _WIN32_WINNT 0x0a00 // Windows 10
#include <windows.h>

void fo_prefer_huge_pages(void *start, size_t bytes) {} // they need a privilege that users lack
int fo_offer_pages(void *start, size_t bytes) {
    return VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE) != NULL;
}

int64_t fo_read_at(intptr_t file, void *target, size_t count, int64_t start) {
    OVERLAPPED place = {.Offset = (DWORD)start, .OffsetHigh = (DWORD)(start >> 32)};
    DWORD got;
    if (ReadFile((HANDLE)file, target, count < MAXLONG ? (DWORD)count : MAXLONG, &got, &place)) return got;
    switch (GetLastError()) {
    case ERROR_HANDLE_EOF: return 0;
    case ERROR_ACCESS_DENIED: return -EBADF; // it is not open for reading
    case ERROR_LOCK_VIOLATION: return -EACCES;
    default: return -EIO;
    }
}

double fo_now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}

void fo_yield(void) { SwitchToThread(); }
void fo_at_fork(void (*before)(void), void (*in_child)(void)) {}

int fo_affinity(int cpus[FO_MAX_CPUS]) {
    DWORD_PTR mask, all;
    int count = 0;
    if (!GetProcessAffinityMask(GetCurrentProcess(), &mask, &all)) return 0;
    for (int cpu = 0; mask; cpu++, mask >>= 1)
        if (mask & 1) cpus[count++] = cpu;
    return count;
}

#ifdef _OPENMP
// Here libgomp builds its barriers from POSIX semaphores and mutexes, which sleep at once, so that a region
// would cost four system calls in a row. The linker sends it to these instead, which first spin as on Linux.
#include <pthread.h>
#define SPINS 3000

int __wrap_sem_init(volatile LONG *count, int shared, unsigned value) { return *count = (LONG)value, 0; }
int __wrap_sem_destroy(volatile LONG *count) { return 0; }
int __wrap_sem_getvalue(volatile LONG *count, int *value) { return *value = *count, 0; }

int __wrap_sem_post(volatile LONG *count) {
    InterlockedIncrement(count);
    WakeByAddressSingle((void *)count);
    return 0;
}

int __wrap_sem_trywait(volatile LONG *count) {
    for (LONG seen; (seen = *count) > 0;)
        if (InterlockedCompareExchange(count, seen - 1, seen) == seen) return 0;
    return errno = EAGAIN, -1;
}

int __wrap_sem_wait(volatile LONG *count) {
    LONG none = 0;
    do {
        for (int spin = 0; spin < SPINS && !*count; spin++) YieldProcessor();
        if (!*count) WaitOnAddress(count, &none, sizeof none, INFINITE);
    } while (__wrap_sem_trywait(count));
    return 0;
}

int __real_pthread_mutex_lock(pthread_mutex_t *mutex);
int __wrap_pthread_mutex_lock(pthread_mutex_t *mutex) {
    for (int spin = 0; spin < SPINS; spin++) {
        if (spin % 4 == 0 && pthread_mutex_trylock(mutex) == 0) return 0;
        YieldProcessor();
    }
    return __real_pthread_mutex_lock(mutex);
}

// When a thread ends, libgomp's destructor reads its thread-local data to end its helpers. MinGW has freed
// that by then, so the destructor moves to a TLS callback whose section sorts before MinGW's own.
void gomp_free_thread(void *);
int __real_pthread_key_create(pthread_key_t *key, void (*destructor)(void *));
int __wrap_pthread_key_create(pthread_key_t *key, void (*destructor)(void *)) {
    return __real_pthread_key_create(key, destructor == gomp_free_thread ? NULL : destructor);
}

static void NTAPI end_helpers(void *module, DWORD reason, void *reserved) {
    if (reason == DLL_THREAD_DETACH) gomp_free_thread(NULL);
}
__attribute__((used, section(".CRT$XLB"))) static const PIMAGE_TLS_CALLBACK AT_THREAD_END = end_helpers;
#endif
#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

void fo_prefer_huge_pages(void *start, size_t bytes) {
#ifdef MADV_HUGEPAGE
    madvise(start, bytes, MADV_HUGEPAGE);
#endif
}

int fo_offer_pages(void *start, size_t bytes) {
#ifdef MADV_FREE
    return madvise(start, bytes, MADV_FREE) == 0;
#else
    return 0;
#endif
}

int64_t fo_read_at(intptr_t file, void *target, size_t count, int64_t start) {
    const ssize_t got = pread((int)file, target, count, start);
    return got < 0 ? -errno : got;
}

double fo_now(void) {
    struct timespec now;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &now); // its CLOCK_MONOTONIC counts whole microseconds
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void fo_yield(void) { sched_yield(); }
void fo_at_fork(void (*before)(void), void (*in_child)(void)) { pthread_atfork(before, NULL, in_child); }

int fo_affinity(int cpus[FO_MAX_CPUS]) {
    int count = 0;
#ifdef CPU_COUNT
    cpu_set_t mask;
    if (sched_getaffinity(0, sizeof mask, &mask)) return 0;
    for (int cpu = 0, all = CPU_COUNT(&mask); count < all; cpu++)
        if (CPU_ISSET(cpu, &mask)) cpus[count++] = cpu;
#endif
    return count;
}
#endif

#ifdef __APPLE__
#include <sys/sysctl.h>

int64_t fo_sysctl(const char *name) {
    int64_t value = 0; // some have four bytes, which are then its low ones
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 ? value : 0;
}

int fo_arm_has(fo_arm_feature feature) {
    if (feature == FO_ARM_I8MM) return fo_sysctl("hw.optional.arm.FEAT_I8MM") != 0;
    if (feature == FO_ARM_BF16) return fo_sysctl("hw.optional.arm.FEAT_BF16") != 0;
    return 1; // the M1 has the others, and macOS 11 has no name for the dot product
}

int fo_arm_is_apple(void) { return 1; }
#else
int64_t fo_sysctl(const char *name) { return 0; }

#if defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>

// Older headers have no names for these bits.
int fo_arm_has(fo_arm_feature feature) {
    static const int bits[] = {[FO_ARM_CRC32] = 7, [FO_ARM_DOT] = 20, [FO_ARM_I8MM] = 13, [FO_ARM_BF16] = 14};
    return getauxval(feature >= FO_ARM_I8MM ? AT_HWCAP2 : AT_HWCAP) >> bits[feature] & 1;
}

int fo_arm_is_apple(void) { // as in a container on a Mac
    uint64_t identity = 0;
    if (getauxval(AT_HWCAP) >> 11 & 1) __asm__ volatile("mrs %0, midr_el1" : "=r"(identity)); // HWCAP_CPUID
    return (identity >> 24 & 0xff) == 0x61;
}
#else
int fo_arm_has(fo_arm_feature feature) { return 0; }
int fo_arm_is_apple(void) { return 0; }
#endif
#endif
