# A pipeline in the form that C runs.

from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy

import numpy as np

cdef extern from "fastops/stream.h":
    enum:
        FO_MAX_WORDS
        FO_MAX_THREADS
        FO_FAULT_SLOT
    ctypedef struct fo_primitive:
        fo_task_fn run
        int64_t tasks, scratch_stride, words, ends_wave
        int64_t word[FO_MAX_WORDS]
        int32_t slot[FO_MAX_WORDS]
    ctypedef struct fo_pace:
        pass
    void fo_run(const fo_primitive *, int64_t count, const int64_t *slots, int threads, fo_pace *, double *seconds) nogil

MAX_THREADS = FO_MAX_THREADS
PRIMITIVE_BYTES = sizeof(fo_primitive)

cdef int64_t runs = 0

cdef set listening = set()
observers = listening


cdef class Workspace:
    cdef list blocks
    cdef int64_t largest_kept

    def __init__(self, int64_t largest_kept=2**62):
        self.blocks, self.largest_kept = [], largest_kept

    cpdef cnp.ndarray take(self, int64_t nbytes):
        if self.blocks:
            block = self.blocks.pop()
            if cnp.PyArray_DIM(<cnp.ndarray>block, 0) >= nbytes:
                return block
            del block  # before its replacement is made
        return Layout((nbytes,), (1,), np.dtype(np.uint8)).allocate()

    cpdef give(self, cnp.ndarray block):
        if cnp.PyArray_DIM(block, 0) <= self.largest_kept:
            self.blocks.append(block)


cdef class Executable:
    cdef fo_primitive *pipeline
    cdef int64_t count
    cdef fo_pace pace
    cdef readonly int64_t transient_bytes
    cdef readonly int threads
    cdef Py_ssize_t input_count
    cdef tuple layouts
    cdef readonly tuple restored
    cdef int64_t restored_bytes
    cdef readonly int64_t used

    def __init__(self, list primitives, int threads, Py_ssize_t input_count, tuple layouts, int64_t transient_bytes,
                 tuple restored):
        cdef fo_primitive *p
        cdef Py_ssize_t word
        cdef double number
        self.pipeline = <fo_primitive *>PyMem_Calloc(len(primitives) + 1, sizeof(fo_primitive))
        if self.pipeline == NULL:
            raise MemoryError
        for address, tasks, scratch_stride, fields, floats, arguments, scratch, ends_wave in primitives:
            assert len(fields) < FO_MAX_WORDS
            p = &self.pipeline[self.count]
            p.run, p.tasks, p.scratch_stride = <fo_task_fn><size_t>address, tasks, scratch_stride
            p.words, p.ends_wave = len(fields) + 1, ends_wave
            for name, value in (<dict>arguments).items():
                word = (<dict>fields)[name]
                if isinstance(value, tuple):
                    storage, _, _, dtype, offset = value
                    p.word[word], p.slot[word] = storage.offset + offset * dtype.itemsize, storage.slot
                elif name in floats:
                    number = value
                    memcpy(&p.word[word], &number, 8)
                elif value is not None:
                    p.word[word] = int(value)
            if scratch is not None:
                p.word[p.words - 1], p.slot[p.words - 1] = scratch.offset, scratch.slot
            self.count += 1
        self.threads, self.input_count, self.layouts = threads, input_count, layouts
        self.transient_bytes, self.used = transient_bytes, runs
        self.restored, self.restored_bytes = restored, sum([array.nbytes for array in restored])

    def __dealloc__(self):
        PyMem_Free(self.pipeline)

    cpdef tuple run(self, tuple inputs, Workspace workspace, cnp.ndarray out=None):
        global runs
        cdef Py_ssize_t at = FO_FAULT_SLOT + 1
        cdef int64_t[3] fault = [0, 0, 0]
        cdef cnp.ndarray block = None, times = None
        cdef double *seconds = NULL
        assert len(inputs) == self.input_count
        runs += 1
        self.used = runs
        if out is None:
            outputs = tuple([None if layout is None
                             else (<Layout>layout).allocate((<Layout>layout).nbytes >= SMALLEST_ALIGNED)
                             for layout in self.layouts])
        else:
            outputs = (out,)
        if self.transient_bytes:
            block = workspace.take(self.transient_bytes)
        if listening:
            times = np.zeros(self.count)
            seconds = <double *>cnp.PyArray_DATA(times)

        cdef int64_t *slots = <int64_t *>PyMem_Malloc(8 * (at + len(inputs) + len(outputs)) + self.restored_bytes)
        if slots == NULL:
            raise MemoryError
        slots[0], slots[1], slots[FO_FAULT_SLOT] = 0, address_of(block), <int64_t>&fault[0]
        for array in inputs:
            slots[at] = address_of(array)
            at += 1
        for array in outputs:
            slots[at] = address_of(array)
            at += 1
        self.copy_restored(<char *>(slots + at), False)
        with nogil:
            fo_run(self.pipeline, self.count, slots, self.threads, &self.pace, seconds)
        if fault[0]:
            self.copy_restored(<char *>(slots + at), True)
        PyMem_Free(slots)

        if block is not None:
            workspace.give(block)
        if fault[0]:
            raise self.explain(fault[0], fault[1], fault[2])
        if times is not None:
            for report in listening.copy():
                report(self, times)
        return outputs

    cdef void copy_restored(self, char *backup, bint back):
        cdef cnp.ndarray array
        for array in self.restored:
            if back:
                memcpy(cnp.PyArray_DATA(array), backup, cnp.PyArray_NBYTES(array))
            else:
                memcpy(backup, cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))
            backup += cnp.PyArray_NBYTES(array)

    cpdef bint can_write(self, object out, tuple inputs, bint in_place):
        cdef Layout layout = self.layouts[0]
        if not (is_plain(out) and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>out) and layout.describes(out)):
            return False
        for array in inputs:
            if array is not None and may_overlap(array, out):
                if not (in_place and address_of(array) == address_of(out) and layout.describes(array)):
                    return False
        return True


cpdef inline int64_t address_of(object array):
    return 0 if array is None else <int64_t>cnp.PyArray_DATA(<cnp.ndarray>array)
