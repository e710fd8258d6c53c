# A profile hook. In Python it would double the time of a trace, nearly all of whose calls are our own.

from enum import IntEnum

cdef extern from "Python.h":
    """
    #include "frameobject.h"
    static PyObject *globals_of(PyFrameObject *frame) {
    #if PY_VERSION_HEX >= 0x030b0000
        return PyFrame_GetGlobals(frame);
    #else
        Py_INCREF(frame->f_globals);
        return frame->f_globals;
    #endif
    }
    #if PY_VERSION_HEX < 0x030b0000
    #define PyThreadState_EnterTracing(thread) (void)(thread)
    #define PyThreadState_LeaveTracing(thread) (void)(thread)
    #endif
    """
    ctypedef struct PyFrameObject:
        pass
    ctypedef int (*Py_tracefunc)(PyObject *, PyFrameObject *, int, PyObject *) except -1
    ctypedef struct ThreadState "PyThreadState":
        Py_tracefunc c_profilefunc, c_tracefunc
        PyObject *c_profileobj
    ThreadState *PyThreadState_Get()
    void PyEval_SetProfile(Py_tracefunc hook, PyObject *argument)
    void PyThreadState_EnterTracing(ThreadState *thread)
    void PyThreadState_LeaveTracing(ThreadState *thread)
    object globals_of(PyFrameObject *frame)
    object PyObject_GenericGetAttr(object thing, object name)
    int PyGC_Disable()
    int PyGC_Enable()
    int PyTrace_CALL, PyTrace_RETURN, PyTrace_C_CALL

cdef enum:
    IGNORED, BUILTINS, WATCHED, MUTED, AS_CALLER

Attention = IntEnum("Attention", "IGNORED BUILTINS WATCHED MUTED AS_CALLER", start=0)


cdef class Watcher:
    cdef dict attention
    cdef list stack
    cdef bint saw_a_call
    cdef Py_tracefunc earlier_hook  # a profiler goes on getting its events
    cdef PyObject *earlier_argument

    def __init__(self, dict attention not None):
        self.attention, self.stack = attention, []

    def run(self, function):
        cdef ThreadState *thread = PyThreadState_Get()
        self.earlier_hook, self.earlier_argument = thread.c_profilefunc, thread.c_profileobj
        keep_alive = or_absent(self.earlier_argument)
        PyEval_SetProfile(watch, <PyObject *>self)
        try:
            result = function()
            return result, self.saw_a_call and thread.c_profileobj == <PyObject *>self
        finally:
            PyEval_SetProfile(self.earlier_hook, self.earlier_argument)

    def unwatched(self, function, *args):
        """For a long call that runs none of users' code. Any hook slows Python by half."""
        cdef ThreadState *thread = PyThreadState_Get()
        if thread.c_profileobj != <PyObject *>self or self.earlier_hook != NULL or thread.c_tracefunc != NULL:
            return function(*args)
        PyThreadState_EnterTracing(thread)  # as inside a hook, where none is called
        try:
            return function(*args)
        finally:
            PyThreadState_LeaveTracing(thread)

    cdef int enter(self, PyFrameObject *frame, int caller) except -1:
        if caller == MUTED:
            return MUTED
        module = dict.get(globals_of(frame), "__name__")
        found = self.attention.get(module)
        cdef int attention = self.attention_for(<object><PyObject *>frame) if found is None else found
        if attention == AS_CALLER:
            attention = caller
        return self.entered(<object><PyObject *>frame) if attention == WATCHED else attention


cdef int watch(PyObject *argument, PyFrameObject *frame, int event, PyObject *detail) except -1:
    cdef Watcher self = <Watcher>argument
    cdef int innermost = self.stack[len(self.stack) - 1] if self.stack else IGNORED
    if self.earlier_hook != NULL:
        self.earlier_hook(self.earlier_argument, frame, event, detail)
    if event == PyTrace_CALL:
        self.saw_a_call = True
        self.stack.append(self.enter(frame, innermost))
    elif event == PyTrace_RETURN and self.stack:
        self.stack.pop()
    elif event == PyTrace_C_CALL and (innermost == WATCHED or innermost == BUILTINS):
        self.called_builtin(<object><PyObject *>frame, <object>detail)
    return 0


def attribute_hook(active, report):
    """A `__getattribute__`. Nearly all reads are our own, and in Python it would be a third of a trace."""

    def hook(thing, name):
        tracer = active.get()
        if tracer is None or not tracer.in_users_code:
            return PyObject_GenericGetAttr(thing, name)
        return report(tracer, thing, name)

    return hook


def without_collecting(function, *args):
    """Planning makes many objects that live until it ends, and each collection would go through all of them."""
    was_enabled = PyGC_Disable()
    try:
        return function(*args)
    finally:
        if was_enabled:
            PyGC_Enable()
