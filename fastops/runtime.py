"""The instruction set and the threads."""

import os
import sys
import warnings
from functools import cache

from fastops._core import native
from fastops._plan import forms
from fastops._support import checks, machine, system
from fastops._support.version import __version__

BY_CALL, BY_VARIABLE = "set_num_threads", "OMP_NUM_THREADS"
WITHOUT_LIBOMP = (
    "fastops was built without libomp, so it uses one thread. For all cores, run `brew install libomp` and install "
    "fastops again, with pip's --force-reinstall --no-cache-dir. OMP_NUM_THREADS=1 silences this"
)


def available_isas() -> list[str]:
    """The instruction sets that this build has and this machine runs, best first."""
    return [name for name, supported in native.built_isas() if supported]


def get_isa() -> str:
    """The instruction set that the kernels use."""
    return native.built_isas()[native.current_isa()][0]


def set_isa(name: str) -> None:
    """Switches the whole process to one of `available_isas()`."""
    with checks.blaming("set_isa"):
        checks.choice("name", name, tuple(available_isas()))
    native.choose_isa(native.built_isas().index((name, True)))


def get_num_threads() -> int:
    """The threads that a call from this thread may use."""
    return native.team_size()


def set_num_threads(n: int) -> None:
    """Sets the thread count for the whole process. It may exceed the cores, and it changes no result."""
    with checks.blaming("set_num_threads"):
        _choose_threads(checks.integer("n", n, 1, native.MAX_THREADS), BY_CALL)


def show_config() -> None:
    """Prints the version, the instruction sets and the forms of lower precision, OpenMP, and the thread count."""
    openmp = native.openmp_version()
    print(f"fastops {__version__}")
    print(f"instruction sets built: {', '.join(name for name, _ in native.built_isas())}")
    print(f"instruction sets available: {', '.join(available_isas())}")
    print(f"instruction set chosen: {get_isa()}")
    chosen = {form.precision: form.name for form in forms.chosen(native.current_isa()).values()}
    print(f"forms built: {', '.join(form.name for form in forms.built()) or 'none'}")
    print(f"forms available: {', '.join(_available_forms()) or 'none'}")
    for precision in forms.WORDS:
        print(f"form chosen for {precision}: {chosen.get(precision, 'none, so float32')}")
    print(f"OpenMP: {openmp or 'not built in, so one thread'}")
    print(f"threads: {get_num_threads()}")
    print(f"thread count from: {_thread_source() if openmp else 'the build'}")


def _available_forms() -> dict[str, forms.Form]:
    return {form.name: form for form in forms.built() if form.supported}


def _thread_source() -> str:
    cores = native.count_cores(machine.usable_cpus())
    threads, source = _choice or (cores, "the cores that this process may use")
    if not _choice and 0 < _quota < cores:
        threads, source = _quota, "the cgroup's CPU quota"
    if get_num_threads() < threads:
        return f"this thread's limit, as threadpoolctl or torch.set_num_threads sets; else {threads}, from {source}"
    if source == BY_VARIABLE and threads == 1 and "paddle" in sys.modules:
        return f"{source}, which importing Paddle sets to 1; import fastops first, or call set_num_threads"
    return source


def _user_chose_threads() -> bool:
    return _choice is not None and _choice[1] in (BY_CALL, BY_VARIABLE)


def _choose_threads(threads: int, source: str) -> None:
    global _choice
    if threads > native.openmp_limit():
        _register_with_threadpoolctl()
    native.set_team_size(threads)
    _choice = threads, source


@cache
def _register_with_threadpoolctl() -> None:
    """Above OpenMP's limit, a limit equal to it changes nothing that could be seen, so it must be stated to us.

    Raising OpenMP's limit would do too, but would give as many threads to every library that shares the runtime.
    On Windows every limit must be stated, since the runtime is inside the extension, where threadpoolctl does not look.
    """
    try:
        from threadpoolctl import LibController, register
    except ImportError:
        return

    def chosen() -> int:
        return _choice[0] if _choice else native.count_cores(machine.usable_cpus())

    class Controller(LibController):
        user_api, internal_api = "openmp", "fastops"
        filename_prefixes, check_symbols = ("native.",), ("fo_team_set_limit",)

        def get_num_threads(self) -> int:
            return min(native.team_limit(), chosen())

        def set_num_threads(self, num_threads: int) -> None:
            native.set_team_limit(num_threads if num_threads < chosen() else native.MAX_THREADS)

        def get_version(self) -> str:
            return __version__

    register(Controller)


def _requested_threads() -> int:
    text = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if text.isdecimal() and int(text) > 0:
        return min(int(text), native.MAX_THREADS)
    if text:
        warnings.warn(f"fastops ignores OMP_NUM_THREADS={text!r}: expected a positive integer", stacklevel=2)
    return 0


def _start() -> tuple[int, str] | None:
    """Applies the environment, and returns its choice of a thread count."""
    with checks.blaming("fastops"):
        set_isa(
            checks.choice("FASTOPS_ISA", os.environ.get("FASTOPS_ISA") or available_isas()[0], tuple(available_isas()))
        )
        if names := os.environ.get("FASTOPS_FORMS"):
            available = _available_forms()
            forms.named = [
                available[checks.choice("FASTOPS_FORMS", name.strip(), tuple(available))] for name in names.split(",")
            ]
    for number, (core, speed) in machine.TOPOLOGY.cpus.items():
        native.describe_cpu(number, core, speed)
    requested = _requested_threads()
    native.init_team(requested, _quota)
    if system.IS_WINDOWS:
        _register_with_threadpoolctl()
    if system.IS_MACOS and not native.openmp_version() and requested != 1:  # pip hides what the build said
        warnings.warn(WITHOUT_LIBOMP, stacklevel=2)
    return (requested, BY_VARIABLE) if requested else None


_quota = system.quota_cores()
_choice = _start()  # (threads, who chose them), unless they follow the cores
