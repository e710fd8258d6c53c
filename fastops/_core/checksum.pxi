from libc.string cimport strerror

cdef extern from "fastops/checksum.h":
    void fo_checksum_init()
    uint32_t fo_checksum(uint32_t earlier, const void *bytes, size_t count) nogil

cdef extern from "fastops/reading.h":
    int FO_TRUNCATED
    int fo_read(intptr_t file, int64_t start, size_t count, void *target, uint32_t *checksum, int threads) nogil

fo_checksum_init()

cdef enum:
    LONGEST_WITH_GIL = 1 << 20  # bytes


cpdef uint32_t checksum(cnp.ndarray array, uint32_t earlier=0) except? 0:
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        array = cnp.PyArray_NewCopy(array, cnp.NPY_CORDER)
    cdef void *start = cnp.PyArray_DATA(array)
    cdef size_t count = cnp.PyArray_NBYTES(array)
    if count <= LONGEST_WITH_GIL:
        return fo_checksum(earlier, start, count)
    with nogil:
        earlier = fo_checksum(earlier, start, count)
    return earlier


def read(intptr_t file, int64_t start, size_t count, cnp.ndarray target, earlier):
    cdef uint32_t total = earlier or 0
    cdef uint32_t *wanted = NULL if earlier is None else &total
    cdef void *memory = NULL
    cdef int error, threads = fo_team_size(0)
    if target is not None:
        assert cnp.PyArray_IS_C_CONTIGUOUS(target) and cnp.PyArray_ISWRITEABLE(target)
        assert <size_t>cnp.PyArray_NBYTES(target) >= count
        memory = cnp.PyArray_DATA(target)
    with nogil:
        error = fo_read(file, start, count, memory, wanted, threads)
    if error == FO_TRUNCATED:
        raise EOFError
    if error:
        raise OSError(error, strerror(error).decode())
    return None if earlier is None else total
