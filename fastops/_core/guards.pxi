# Guards run before every traced call, so each is a few loads and a comparison of pointers.

from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.ref cimport PyObject
from libc.string cimport memcmp

cdef extern from "Python.h":
    PyObject *_PyType_Lookup(PyTypeObject *kind, object name)
    PyObject *PyCell_GET(object cell)
    PyObject *PyFunction_GET_CODE(object function)
    PyObject *PyFunction_GET_DEFAULTS(object function)
    PyObject *PyFunction_GET_KW_DEFAULTS(object function)
    object PyObject_GenericGetDict(object thing, void *context)

cdef object absent = object()
ABSENT = absent


cdef inline object or_absent(PyObject *found):
    return absent if found == NULL else <object>found


def class_attribute(kind, name):
    assert issubclass(type(kind), type) and isinstance(name, str)
    return or_absent(_PyType_Lookup(<PyTypeObject *>kind, name))


def instance_dict(thing):
    try:
        return PyObject_GenericGetDict(thing, NULL)
    except AttributeError:
        return None


cdef bint equals(object a, object b) except -1:
    """Of two objects that are not one: whether they are equal values that never change."""
    cdef double first, second
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is float:
        first, second = a, b
        return memcmp(&first, &second, sizeof(double)) == 0
    if kind is tuple:
        return has_items(a, b)
    if isinstance(a, np.number):
        return a.dtype == b.dtype and a.tobytes() == b.tobytes()
    return (kind is int or kind is str or kind is bytes) and a == b


cdef bint has_items(object items, tuple expected) except -1:
    if len(items) != len(expected):
        return False
    cdef Py_ssize_t at = 0
    for item in items:
        if at == len(expected) or not (item is expected[at] or equals(item, expected[at])):
            return False
        at += 1
    return True


cdef class Guard:
    cdef readonly object holder, key, expected

    def __init__(self, holder, key=None):
        self.holder, self.key = holder, key
        self.expected = self.fetch()

    cpdef object fetch(self):
        raise NotImplementedError

    cdef bint holds(self) except -1:
        found = self.fetch()
        return found is self.expected or equals(found, self.expected)


@cython.final
cdef class ItemGuard(Guard):
    def __init__(self, holder, key):
        assert isinstance(holder, dict)
        Guard.__init__(self, holder, key)

    cpdef object fetch(self):
        return or_absent(PyDict_GetItemWithError(self.holder, self.key))


@cython.final
cdef class CellGuard(Guard):
    cpdef object fetch(self):
        return or_absent(PyCell_GET(self.holder))


@cython.final
cdef class ClassGuard(Guard):
    def __init__(self, holder, key):
        class_attribute(holder, key)  # checks them
        Guard.__init__(self, holder, key)

    cpdef object fetch(self):
        return or_absent(_PyType_Lookup(<PyTypeObject *>self.holder, self.key))


@cython.final
cdef class AttributeGuard(Guard):
    cpdef object fetch(self):
        try:
            return getattr(self.holder, self.key)
        except Exception:
            return absent


@cython.final
cdef class CallGuard(Guard):
    cpdef object fetch(self):
        try:
            return self.key(self.holder)
        except Exception:
            return absent


@cython.final
cdef class FunctionGuard(Guard):
    cpdef object fetch(self):
        return (<object>PyFunction_GET_CODE(self.holder), or_absent(PyFunction_GET_DEFAULTS(self.holder)),
                or_absent(PyFunction_GET_KW_DEFAULTS(self.holder)))

    cdef bint holds(self) except -1:
        cdef tuple expected = <tuple>self.expected
        return (PyFunction_GET_CODE(self.holder) == <PyObject *>expected[0]
                and or_absent(PyFunction_GET_DEFAULTS(self.holder)) is expected[1]
                and or_absent(PyFunction_GET_KW_DEFAULTS(self.holder)) is expected[2])


@cython.final
cdef class ContentsGuard(Guard):
    cpdef object fetch(self):
        if isinstance(self.holder, dict):
            return tuple([part for pair in dict.items(self.holder) for part in pair])
        return tuple(self.holder)

    cdef bint holds(self) except -1:
        cdef tuple expected = <tuple>self.expected
        cdef Py_ssize_t place = 0, at = 0
        cdef PyObject *pair[2]
        if not isinstance(self.holder, dict):
            return has_items(self.holder, expected)
        while PyDict_Next(self.holder, &place, &pair[0], &pair[1]):
            for side in range(2):
                if at == len(expected):
                    return False
                if pair[side] != <PyObject *>expected[at] and not equals(<object>pair[side], expected[at]):
                    return False
                at += 1
        return at == len(expected)


@cython.final
cdef class LayoutGuard(Guard):
    cpdef object fetch(self):
        cdef cnp.ndarray array = self.holder
        cdef size_t size = sizeof(cnp.npy_intp) * cnp.PyArray_NDIM(array)
        return (address_of(array), <object>cnp.PyArray_DESCR(array),
                PyBytes_FromStringAndSize(<char *>cnp.PyArray_DIMS(array), size),
                PyBytes_FromStringAndSize(<char *>cnp.PyArray_STRIDES(array), size))

    cdef bint holds(self) except -1:
        cdef cnp.ndarray array = <cnp.ndarray>self.holder
        cdef Py_ssize_t size = sizeof(cnp.npy_intp) * cnp.PyArray_NDIM(array)
        address, dtype, shape, strides = <tuple>self.expected
        return (<int64_t>address == address_of(array) and <PyObject *>dtype == <PyObject *>cnp.PyArray_DESCR(array)
                and len(<bytes>shape) == size
                and (size == 0 or (memcmp(PyBytes_AS_STRING(shape), cnp.PyArray_DIMS(array), size) == 0
                                   and memcmp(PyBytes_AS_STRING(strides), cnp.PyArray_STRIDES(array), size) == 0)))


@cython.final
cdef class ChecksumGuard(Guard):
    cpdef object fetch(self):
        return checksum(self.holder)


@cython.final
cdef class Guards:
    cdef list members
    cdef readonly int64_t passes

    def __init__(self, members=()):
        self.members = [<Guard?>guard for guard in members]

    cpdef Guard failed(self):
        members = self.members  # a guard may run Python, and that may call `clear`
        if members is not None:
            for guard in members:
                if not (<Guard>guard).holds():
                    return <Guard>guard
        return None

    def hold(self):
        if self.failed() is not None or self.members is None:
            return False
        self.passes += 1
        return True

    def clear(self, *_):
        self.members = None
