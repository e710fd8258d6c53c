# Making arrays in our own memory, and describing the caller's.

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF, PyTypeObject

cdef extern from "numpy/arrayobject.h":
    """
    #include "fastops/memory.h"
    static void *handler_malloc(void *context, size_t bytes) { return fo_allocate(bytes); }
    static void *handler_calloc(void *context, size_t count, size_t size) {
        void *block = fo_allocate(count * size);
        return block ? memset(block, 0, count * size) : NULL;
    }
    static void *handler_realloc(void *context, void *block, size_t bytes) { return fo_reallocate(block, bytes); }
    static void handler_free(void *context, void *block, size_t bytes) { fo_release(block); }
    static PyDataMem_Handler memory_handler = {
        "fastops", 1, {NULL, handler_malloc, handler_calloc, handler_realloc, handler_free}};
    """
    char memory_handler
    PyTypeObject PyArray_Type
    object PyDataMem_SetHandler(object handler)
    object PyArray_NewFromDescr(PyTypeObject *kind, cnp.dtype dtype, int ndim, cnp.npy_intp *shape,
                                cnp.npy_intp *strides, void *data, int flags, void *base)

cdef object handler = PyCapsule_New(&memory_handler, "mem_handler", NULL)

cdef enum:
    MOST_AXES = 64
    SMALLEST_ALIGNED = 8192  # below this many bytes, changing NumPy's allocator costs more than alignment gains


@cython.final
cdef class Layout:
    cdef readonly cnp.dtype dtype
    cdef int ndim
    cdef bint is_symbolic  # then each size and stride is its place among a program's sizes
    cdef cnp.npy_intp shape[MOST_AXES]
    cdef cnp.npy_intp strides[MOST_AXES]

    def __init__(self, tuple shape, tuple strides, cnp.dtype dtype, bint is_symbolic=False):
        if len(shape) > MOST_AXES:
            raise ValueError(f"an array has at most {MOST_AXES} axes, got {len(shape)}")
        self.dtype, self.ndim, self.is_symbolic = dtype, len(shape), is_symbolic
        for i in range(self.ndim):
            self.shape[i], self.strides[i] = shape[i], strides[i] * (1 if is_symbolic else dtype.itemsize)

    cdef inline Layout at(self, const int64_t *sizes):
        if not self.is_symbolic:
            return self
        cdef Layout layout = Layout.__new__(Layout)
        layout.dtype, layout.ndim = self.dtype, self.ndim
        for i in range(self.ndim):
            layout.shape[i], layout.strides[i] = sizes[self.shape[i]], sizes[self.strides[i]] * self.dtype.itemsize
        return layout

    def sizes(self):
        return tuple([self.shape[i] for i in range(self.ndim)])

    cdef cnp.ndarray allocate_result(self):
        cdef int64_t nbytes = self.dtype.itemsize
        for i in range(self.ndim):
            nbytes *= self.shape[i]
        return self.allocate(nbytes >= SMALLEST_ALIGNED)

    cpdef cnp.ndarray allocate(self, bint aligned=True):
        previous = PyDataMem_SetHandler(handler) if aligned else None
        try:
            Py_INCREF(self.dtype)  # the call steals a reference
            return PyArray_NewFromDescr(&PyArray_Type, self.dtype, self.ndim, self.shape, self.strides, NULL, 0, NULL)
        finally:
            if aligned:
                PyDataMem_SetHandler(previous)

    cdef cnp.ndarray view(self, int64_t address):
        """Of memory that it does not keep alive."""
        Py_INCREF(self.dtype)
        return PyArray_NewFromDescr(&PyArray_Type, self.dtype, self.ndim, self.shape, self.strides, <void *>address,
                                    cnp.NPY_ARRAY_WRITEABLE, NULL)

    cdef bint describes(self, cnp.ndarray array):
        if cnp.PyArray_NDIM(array) != self.ndim or cnp.PyArray_TYPE(array) != self.dtype.type_num:
            return False
        for i in range(self.ndim):
            if cnp.PyArray_DIM(array, i) != self.shape[i]:
                return False
            if self.shape[i] > 1 and cnp.PyArray_STRIDE(array, i) != self.strides[i]:
                return False
        return True


cdef inline bint is_plain(object array):
    return (cnp.PyArray_CheckExact(array) and cnp.PyArray_ISALIGNED(<cnp.ndarray>array)
            and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>array))


cdef bint may_overlap(cnp.ndarray first, cnp.ndarray second):
    cdef int64_t low[2]
    cdef int64_t high[2]
    cdef int64_t reach
    cdef cnp.ndarray array
    for side in range(2):
        array = second if side else first
        low[side] = <int64_t>cnp.PyArray_DATA(array)
        high[side] = low[side] + cnp.PyArray_ITEMSIZE(array)
        for i in range(cnp.PyArray_NDIM(array)):
            reach = (cnp.PyArray_DIM(array, i) - 1) * cnp.PyArray_STRIDE(array, i)
            if reach < 0:
                low[side] += reach
            else:
                high[side] += reach
    return low[0] < high[1] and low[1] < high[0]


cpdef bytes signature(tuple arrays):
    cdef Py_ssize_t words = 1, at = 1
    cdef cnp.ndarray array
    for item in arrays:
        if item is None:
            words += 1
        elif is_plain(item):
            words += 1 + 2 * cnp.PyArray_NDIM(<cnp.ndarray>item)
        else:
            return None
    cdef bytes key = PyBytes_FromStringAndSize(NULL, 8 * words)
    cdef int64_t *word = <int64_t *>PyBytes_AS_STRING(key)
    word[0] = fo_team_size(0) * 256 + chosen_isa
    for item in arrays:
        if item is None:
            word[at] = -1
        else:
            array = <cnp.ndarray>item
            word[at] = <int64_t>cnp.PyArray_TYPE(array) * 256 + cnp.PyArray_NDIM(array)
            for i in range(cnp.PyArray_NDIM(array)):
                word[at + 1], word[at + 2] = cnp.PyArray_DIM(array, i), cnp.PyArray_STRIDE(array, i)
                at += 2
        at += 1
    return key


def without_sizes(bytes key not None):
    cdef const int64_t *word = <const int64_t *>PyBytes_AS_STRING(key)
    cdef Py_ssize_t at = 1
    cdef list kinds = [word[0]]
    while at < len(key) // 8:
        kinds.append(word[at])
        at += 1 if word[at] < 0 else 1 + 2 * (word[at] % 256)
    return tuple(kinds)
