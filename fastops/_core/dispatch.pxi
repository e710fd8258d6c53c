# The short path from a function call to its kernels.

cdef class Dispatcher:
    cdef dict plans  # a Cache's entries; those of a function need no guards
    cdef readonly Workspace workspace
    cdef readonly bint in_place

    def __init__(self, dict plans, Workspace workspace, bint in_place):
        self.plans, self.workspace, self.in_place = plans, workspace, in_place

    def run(self, tuple options, tuple arrays, out=None):
        cdef Executable program
        try:
            found = self.plans.get((signature(arrays), None, options))
        except (TypeError, ValueError):  # an option that cannot be a key; the long path says what is wrong with it
            found = None
        if found is not None:
            program = (<list>found)[0].program
            if out is None or program.can_write(out, arrays, self.in_place):
                return program.run(arrays, self.workspace, out)
        return self.prepare_and_run(options, arrays, out)
