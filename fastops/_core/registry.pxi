# The kernel tables, the chosen instruction set and the thread count.

cdef extern from "fastops/table.h":
    ctypedef void (*fo_task_fn)(const void *, int64_t, void *) noexcept nogil
    ctypedef struct fo_kernel:
        const char *name
        const char *fields
        size_t size
        fo_task_fn run
    ctypedef struct fo_table:
        int lanes, wide_lanes, takes_pairs, group_words, tile_vectors, kernel_count
        int tile_rows[4]
        const fo_kernel *kernels
    ctypedef struct fo_isa:
        const char *name
        int (*supported)() noexcept
        const fo_table *float32
        const fo_table *float64
    const fo_isa *fo_isas
    int fo_isa_count
    int fo_is_early_intel()
    ctypedef struct fo_form:
        const char *name
        const char *isa
        const char *precision
        int (*supported)() noexcept
        int (*gains)() noexcept
        const fo_table *table
    const fo_form *fo_forms

cdef extern from "fastops/system.h":
    enum: FO_MAX_CPUS
    int fo_affinity(int *cpus)
    int64_t fo_sysctl(const char *name)

cdef extern from "fastops/team.h":
    ctypedef struct fo_cpu:
        int core, speed
    void fo_describe_cpu(int number, fo_cpu)
    int fo_count_cores(const int *cpus, int count)
    int fo_openmp_version()
    void fo_team_init(int requested, int quota)
    void fo_team_set_size(int threads)
    int fo_team_size(int fresh)
    int fo_openmp_limit()
    int fo_team_limit()
    void fo_team_set_limit(int threads)
    int fo_bound_cpus(int *cpus, int capacity)

cdef int chosen_isa = fo_isa_count - 1
# Asked once, because in a virtual machine each question to the CPU traps.
cdef list isas = [(fo_isas[i].name.decode(), bool(fo_isas[i].supported())) for i in range(fo_isa_count)]


def built_isas():
    return list(isas)


def choose_isa(int index):
    global chosen_isa
    chosen_isa = index


def current_isa():
    return chosen_isa


def is_early_intel():
    return bool(fo_is_early_intel())


def built_forms():
    cdef const fo_form *form = fo_forms
    forms = []
    while form.name:
        names = form.name.decode(), form.isa.decode(), form.precision.decode()
        forms.append((*names, bool(form.supported()), bool(form.gains()), <size_t>form.table))
        form += 1
    return forms


def table_address(int isa, int itemsize):
    return <size_t>(fo_isas[isa].float32 if itemsize == 4 else fo_isas[isa].float64)


def read_table(size_t address):
    cdef const fo_table *table = <const fo_table *>address
    cdef const fo_kernel *kernel
    kernels = {}
    for i in range(table.kernel_count):
        kernel = &table.kernels[i]
        kernels[kernel.name.decode()] = (kernel.fields.decode(), kernel.size, <size_t>kernel.run)
    tile_rows = [table.tile_rows[i] for i in range(table.tile_vectors)]
    return table.lanes, bool(table.wide_lanes), bool(table.takes_pairs), table.group_words, tile_rows, kernels


def openmp_version():
    return fo_openmp_version()


def describe_cpu(int number, int core, int speed):
    fo_describe_cpu(number, fo_cpu(core, speed))


def count_cores(cpus):
    cdef cnp.ndarray numbers = np.array(list(cpus), np.intc)
    return fo_count_cores(<const int *>cnp.PyArray_DATA(numbers), len(numbers))


def init_team(int requested, int quota):
    fo_team_init(requested, quota)


def set_team_size(int threads):
    fo_team_set_size(threads)


def team_size():
    return fo_team_size(1)


def openmp_limit():
    return fo_openmp_limit()


def team_limit():
    return fo_team_limit()


def set_team_limit(int threads):
    fo_team_set_limit(threads)


def bound_cpus():
    cdef cnp.npy_intp count = fo_bound_cpus(NULL, 0)
    cdef cnp.ndarray cpus = cnp.PyArray_ZEROS(1, &count, cnp.NPY_INT, 0)
    fo_bound_cpus(<int *>cnp.PyArray_DATA(cpus), count)
    return set(cpus.tolist())


def affinity():
    cdef int[FO_MAX_CPUS] cpus
    return {cpus[i] for i in range(fo_affinity(cpus))}


def sysctl(str name):
    return fo_sysctl(name.encode())
