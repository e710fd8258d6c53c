# The arithmetic on sizes that a program does before it runs.

from libc.string cimport memcpy

cdef extern from "fastops/sizes.h":
    ctypedef union fo_number:
        int64_t whole
    ctypedef struct fo_step:
        pass
    ctypedef struct fo_gap:
        pass
    ctypedef struct fo_arena:
        int64_t size
    const char *fo_operation_names
    fo_arena fo_empty_arena(fo_gap *)
    int64_t fo_place(fo_arena *, int64_t bytes)
    void fo_vacate(fo_arena *, int64_t offset, int64_t bytes)
    bint fo_calculate(const fo_step *, int64_t count, fo_number *registers, int64_t first, fo_arena *)

TAPE_OPERATIONS = fo_operation_names.decode().split()


@cython.final
cdef class Arena:
    cdef bytes gaps
    cdef fo_arena arena

    def __init__(self, Py_ssize_t blocks):
        self.gaps = PyBytes_FromStringAndSize(NULL, (blocks + 1) * sizeof(fo_gap))
        self.arena = fo_empty_arena(<fo_gap *>PyBytes_AS_STRING(self.gaps))

    def place(self, int64_t nbytes):
        if (offset := fo_place(&self.arena, nbytes)) < 0:
            raise ValueError("its arrays are too large to index together: the limit is 2**56 bytes")
        return offset

    def vacate(self, int64_t offset, int64_t nbytes):
        fo_vacate(&self.arena, offset, nbytes)

    def size(self):
        return self.arena.size


@cython.final
cdef class Tape:
    cdef bytes steps, outputs, registers
    cdef Py_ssize_t word_bytes, first, count
    cdef Arena arena

    def __init__(self, Py_ssize_t words, bytes constants, bytes steps, bytes outputs, Py_ssize_t blocks):
        self.steps, self.outputs, self.arena = steps, outputs, Arena(blocks)
        self.word_bytes, self.first, self.count = 8 * words, words + len(constants) // 8, len(steps) // sizeof(fo_step)
        self.registers = PyBytes_FromStringAndSize(NULL, 8 * (self.first + self.count + 1))
        memcpy(PyBytes_AS_STRING(self.registers) + self.word_bytes, PyBytes_AS_STRING(constants), len(constants))

    cdef bytes calculate(self, bytes words):
        """The outputs, or None. The GIL is held throughout, so one set of registers serves all threads."""
        if len(words) != self.word_bytes:
            return None
        cdef fo_number *registers = <fo_number *>PyBytes_AS_STRING(self.registers)
        cdef fo_arena arena = fo_empty_arena(<fo_gap *>PyBytes_AS_STRING(self.arena.gaps))
        memcpy(registers, PyBytes_AS_STRING(words), self.word_bytes)
        if not fo_calculate(<fo_step *>PyBytes_AS_STRING(self.steps), self.count, registers, self.first, &arena):
            return None
        cdef Py_ssize_t i, count = len(self.outputs) // 4
        cdef const int32_t *outputs = <const int32_t *>PyBytes_AS_STRING(self.outputs)
        cdef bytes sizes = PyBytes_FromStringAndSize(NULL, 8 * count)
        cdef int64_t *size = <int64_t *>PyBytes_AS_STRING(sizes)
        for i in range(count):
            size[i] = registers[outputs[i]].whole
        return sizes
