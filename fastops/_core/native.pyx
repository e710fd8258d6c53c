# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""The one extension module. native.pyi documents what it exports."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, intptr_t, uint32_t

cnp.import_array()

include "registry.pxi"
include "arrays.pxi"
include "tape.pxi"
include "executable.pxi"
include "dispatch.pxi"
include "gate.pxi"
include "checksum.pxi"
include "guards.pxi"
include "watcher.pxi"
