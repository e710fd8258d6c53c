# In C, so that neither another thread nor a KeyboardInterrupt can come between a test and a set.

cdef extern from "fastops/system.h":
    void fo_at_fork(void (*before)() noexcept nogil, void (*in_child)() noexcept nogil)

# A gate is shut while it holds this number. A forked child gets a new one: the threads that were inside are gone.
cdef int64_t process_mark = 1


cdef void renew_mark() noexcept nogil:
    global process_mark
    process_mark += 1


fo_at_fork(NULL, renew_mark)


cdef class Gate:
    cdef int64_t mark
    cdef object name

    def __init__(self, name):
        self.name = name

    def __enter__(self):
        if self.mark == process_mark:
            raise RuntimeError(f"{self.name}: two calls at once; give each thread its own copy, or serve with freeze()")
        self.mark = process_mark

    def __exit__(self, kind, error, traceback):
        self.mark = 0
