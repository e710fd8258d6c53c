cdef extern from "fastops/checksum.h":
    void fo_checksum_init()
    uint32_t fo_checksum(uint32_t earlier, const void *bytes, size_t count) nogil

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
