# The short path from a function call to its kernels.

cdef class Dispatcher:
    cdef dict programs
    cdef readonly Workspace workspace
    cdef readonly bint in_place

    def __init__(self, dict programs, Workspace workspace, bint in_place):
        self.programs, self.workspace, self.in_place = programs, workspace, in_place

    def run(self, tuple options, tuple arrays, out=None):
        try:
            found = self.programs.get((options, signature(arrays)))
        except (TypeError, ValueError):  # an option that cannot be a key; the long path says what is wrong with it
            found = None
        if found is not None and (out is None or (<Executable>found).can_write(out, arrays, self.in_place)):
            return (<Executable>found).run(arrays, self.workspace, out)
        return self.prepare_and_run(options, arrays, out)
