# A pipeline in the form that C runs.

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from cpython.tuple cimport PyTuple_Check

import numpy as np

cdef extern from "fastops/stream.h":
    enum:
        FO_MAX_WORDS
        FO_MAX_THREADS
        FO_FAULT_SLOT
        FO_POLL
    ctypedef struct fo_argument:
        int64_t word
        int32_t size, slot
    ctypedef struct fo_primitive:
        int64_t kind
        fo_task_fn run
        fo_argument tasks, scratch_stride, rounds
        int64_t words, ends_wave
        fo_argument arguments[FO_MAX_WORDS]
    ctypedef struct fo_pace:
        pass
    ctypedef struct fo_measure:
        pass
    ctypedef struct fo_job:
        const fo_primitive *pipeline
        int64_t count
        const int64_t *slots
        const int64_t *sizes
        int threads, most_threads
        double cycles
        fo_pace *pace
        int64_t *cursors
        int (*host)(void *, int64_t) noexcept nogil
        void *context
        fo_measure *measures
        double *task_seconds
    void fo_run(const fo_job *) nogil
    void fo_run_controlled(const fo_job *) nogil

cdef enum:
    TRANSIENT_SLOT = 1
    SIZES_SLOT = FO_FAULT_SLOT + 1
    THREADS = 0
    MOST_THREADS, CYCLES, TRANSIENT_BYTES, SAVED_BYTES, FIGURES

MAX_THREADS = FO_MAX_THREADS
PRIMITIVE_BYTES = sizeof(fo_primitive)

cdef int64_t runs = 0

cdef set listening = set(), listening_to_tasks = set()
observers, task_observers = listening, listening_to_tasks


cpdef int64_t with_headroom(int64_t nbytes):
    return nbytes + nbytes // 4 if nbytes < 1 << 26 else nbytes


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
            nbytes = with_headroom(nbytes)
        return Layout((nbytes,), (1,), np.dtype(np.uint8)).allocate()

    cpdef give(self, cnp.ndarray block):
        if cnp.PyArray_DIM(block, 0) <= self.largest_kept:
            self.blocks.append(block)


@cython.final
cdef class Code:
    """What a program's copies for different sizes share."""

    cdef fo_primitive *pipeline
    cdef int64_t count, used
    cdef fo_pace *paces
    cdef bint is_controlled
    cdef Py_ssize_t cursor_count
    cdef tuple hosts
    cdef fo_argument figures[FIGURES]
    cdef Tape tape
    cdef Py_ssize_t input_count
    cdef tuple layouts, restored
    cdef int64_t restored_bytes
    cdef object index_of

    def __dealloc__(self):
        PyMem_Free(self.pipeline)
        PyMem_Free(self.paces)

    cdef int encode(self, fo_argument *argument, object value, bint is_float=False) except -1:
        cdef double number
        if type(value) is not int and (index := self.index_of(value, is_float)):
            argument.size = index
        elif is_float:
            number = value
            memcpy(&argument.word, &number, 8)
        else:
            argument.word = int(value)
        return 0

    cdef int add(self, tuple primitive) except -1:
        cdef fo_primitive *p = &self.pipeline[self.count]
        cdef fo_argument *argument
        kind, address, tasks, rounds, scratch_stride, fields, floats, arguments, scratch, ends_wave = primitive
        assert len(fields) < FO_MAX_WORDS
        p.run, p.words, p.ends_wave = <fo_task_fn><size_t>address, len(fields) + 1, ends_wave
        p.kind = kind
        self.is_controlled |= p.kind != 0
        self.encode(&p.tasks, tasks)
        self.encode(&p.rounds, rounds)
        self.encode(&p.scratch_stride, scratch_stride)
        for name, value in (<dict>arguments).items():
            argument = &p.arguments[<Py_ssize_t>(<dict>fields)[name]]
            if PyTuple_Check(value):
                storage, _, _, dtype, offset = value
                argument.slot = storage.slot
                self.encode(argument, storage.offset + offset * dtype.itemsize)
            elif value is not None:
                self.encode(argument, value, name in floats)
        if scratch is not None:
            p.arguments[p.words - 1].slot = scratch.slot
            self.encode(&p.arguments[p.words - 1], scratch.offset)
        self.count += 1
        return 0


@cython.final
cdef class HostCalls:
    """Those of one run."""

    cdef tuple hosts
    cdef const int64_t *cursors
    cdef const int64_t *sizes
    cdef object error


cdef int call_host(void *context, int64_t number) noexcept with gil:
    cdef HostCalls calls = <HostCalls>context
    cdef list arrays = []
    try:
        if number == FO_POLL:
            return PyErr_CheckSignals()
        function, places = calls.hosts[number]
        for cursor, layout in places:
            arrays.append((<Layout>layout).at(calls.sizes).view(calls.cursors[<Py_ssize_t>cursor]))
        function(*arrays)
    except BaseException as error:
        calls.error = error
    return calls.error is not None


cdef bytes NO_SIZES = bytes(8)


cdef class Executable:
    cdef Code code
    cdef bytes sizes
    cdef readonly bytes words
    cdef readonly int threads
    cdef int most_threads
    cdef double cycles
    cdef readonly int64_t transient_bytes, saved_bytes

    def __init__(self, list primitives, tuple figures, Py_ssize_t input_count, tuple layouts, tuple restored, tape,
                 Py_ssize_t cursor_count, tuple hosts):
        cdef Code code = Code()
        code.pipeline = <fo_primitive *>PyMem_Calloc(len(primitives) + 1, sizeof(fo_primitive))
        if code.pipeline == NULL:
            raise MemoryError
        code.index_of = tape.index_of
        for primitive in primitives:
            code.add(primitive)
        code.paces = <fo_pace *>PyMem_Calloc(code.count if code.is_controlled else 1, sizeof(fo_pace))
        if code.paces == NULL:
            raise MemoryError
        code.cursor_count, code.hosts = cursor_count, hosts
        for at in range(FIGURES):
            code.encode(&code.figures[<int>at], figures[at])
        code.input_count, code.layouts, code.used = input_count, layouts, runs
        code.restored, code.restored_bytes = restored, sum([array.nbytes for array in restored])
        code.tape, code.index_of, self.code, self.words = tape.finish(), None, code, b""
        if code.tape is None:
            self.take_sizes(NO_SIZES)

    cdef void take_sizes(self, bytes sizes) noexcept:
        cdef int64_t[FIGURES] figures
        cdef const int64_t *size = <const int64_t *>PyBytes_AS_STRING(sizes)
        for at in range(<int>FIGURES):
            figures[at] = self.code.figures[at].word + size[self.code.figures[at].size]
        self.sizes, self.threads, self.cycles = sizes, figures[<int>THREADS], figures[<int>CYCLES]
        self.most_threads = figures[<int>MOST_THREADS]
        self.transient_bytes, self.saved_bytes = figures[<int>TRANSIENT_BYTES], figures[<int>SAVED_BYTES]

    def at(self, bytes words not None):
        sizes = self.code.tape.calculate(words) if self.code.tape is not None else None
        if sizes is None:
            return None
        cdef Executable other = Executable.__new__(type(self))
        other.code, other.words = self.code, words
        setattr(other, "__dict__", getattr(self, "__dict__"))
        other.take_sizes(sizes)
        return other

    @property
    def used(self):
        return self.code.used

    @property
    def restored(self):
        return self.code.restored

    @property
    def size_bytes(self):
        return len(self.sizes) + len(self.words)

    @property
    def outline(self):
        cdef const int64_t *size = <const int64_t *>PyBytes_AS_STRING(self.sizes)
        cdef const fo_primitive *p
        rows = []
        for index in range(self.code.count):
            p = self.code.pipeline + <int64_t>index
            rows.append((p.tasks.word + size[p.tasks.size], p.rounds.word + size[p.rounds.size], bool(p.ends_wave)))
        return rows

    def layout(self, Py_ssize_t index):
        return (<Layout?>self.code.layouts[index]).at(<const int64_t *>PyBytes_AS_STRING(self.sizes))

    cpdef tuple run(self, tuple inputs, Workspace workspace, cnp.ndarray out=None, bint is_timed=True):
        global runs
        cdef Code code = self.code
        cdef Py_ssize_t at = SIZES_SLOT + 1
        cdef int64_t[3] fault = [0, 0, 0]
        cdef cnp.ndarray block = None, measures = None, task_seconds = None
        assert len(inputs) == code.input_count and self.sizes is not None
        cdef const int64_t *sizes = <const int64_t *>PyBytes_AS_STRING(self.sizes)
        runs += 1
        code.used = runs
        if out is None:
            outputs = tuple([None if layout is None else (<Layout>layout).at(sizes).allocate_result()
                             for layout in code.layouts])
        else:
            outputs = (out,)
        if self.transient_bytes:
            block = workspace.take(self.transient_bytes)
        if is_timed and listening:
            measures = np.zeros((code.count, 2))
        if is_timed and listening_to_tasks and not code.is_controlled:
            task_seconds = np.zeros(sum([tasks * rounds for tasks, rounds, _ in self.outline]))

        cdef Py_ssize_t slot_count = at + len(inputs) + len(outputs) + code.cursor_count
        cdef int64_t *slots = <int64_t *>PyMem_Malloc(8 * slot_count + code.restored_bytes)
        if slots == NULL:
            raise MemoryError
        slots[0], slots[<int>TRANSIENT_SLOT] = 0, address_of(block)
        slots[FO_FAULT_SLOT], slots[<int>SIZES_SLOT] = <int64_t>&fault[0], <int64_t>sizes
        for array in inputs:
            slots[at] = address_of(array)
            at += 1
        for array in outputs:
            slots[at] = address_of(array)
            at += 1
        self.copy_restored(<char *>(slots + slot_count), False)
        cdef HostCalls calls = None
        if code.is_controlled:
            calls = HostCalls.__new__(HostCalls)
            calls.hosts, calls.cursors, calls.sizes = code.hosts, slots + at, sizes
        cdef fo_job job = fo_job(code.pipeline, code.count, slots, sizes, self.threads, self.most_threads, self.cycles,
                                 code.paces, slots + at, call_host, <void *>calls,
                                 <fo_measure *>address_of(measures), <double *>address_of(task_seconds))
        with nogil:
            if code.is_controlled:
                fo_run_controlled(&job)
            else:
                fo_run(&job)
        if fault[0]:
            self.copy_restored(<char *>(slots + slot_count), True)
        PyMem_Free(slots)

        if block is not None:
            workspace.give(block)
        if fault[0] < 0:
            error, calls.error = calls.error, None
            raise error
        if fault[0]:
            raise self.explain(fault[0], fault[1], fault[2])
        if measures is not None:
            for report in listening.copy():
                report(self, measures)
        if task_seconds is not None:
            for report in listening_to_tasks.copy():
                report(self, task_seconds)
        return outputs

    cdef void copy_restored(self, char *backup, bint back):
        cdef cnp.ndarray array
        for array in self.code.restored:
            if back:
                memcpy(cnp.PyArray_DATA(array), backup, cnp.PyArray_NBYTES(array))
            else:
                memcpy(backup, cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))
            backup += cnp.PyArray_NBYTES(array)

    cpdef bint can_write(self, object out, tuple inputs, bint in_place):
        cdef Layout layout = (<Layout>self.code.layouts[0]).at(<const int64_t *>PyBytes_AS_STRING(self.sizes))
        if not (is_plain(out) and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>out) and layout.describes(out)):
            return False
        for array in inputs:
            if array is not None and may_overlap(array, out):
                if not (in_place and address_of(array) == address_of(out) and layout.describes(array)):
                    return False
        return True


cpdef inline int64_t address_of(object array):
    return 0 if array is None else <int64_t>cnp.PyArray_DATA(<cnp.ndarray>array)
