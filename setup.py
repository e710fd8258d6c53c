"""Builds the one extension: the Cython wrappers, the host code, and the kernels once for each target and form.

FASTOPS_NO_OPENMP=1   build for one thread, where the compiler has no OpenMP
FASTOPS_WERROR=1      treat the C compiler's warnings as errors
FASTOPS_SANITIZE=1    build with AddressSanitizer and UndefinedBehaviorSanitizer
FASTOPS_LIBOMP=dir    on macOS, link the libomp of this prefix, and put a copy into the wheel
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

# Instruction set: (the macro of the architecture that has it, its flags). fastops/kernels/host/cpu.c lists them too.
AVX2 = ["-mavx2", "-mfma"]
INSTRUCTION_SETS = {
    "avx512": ("__x86_64__", [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]),
    "avx2": ("__x86_64__", AVX2),
    "neon": ("__aarch64__", []),
    "generic": ("__STDC__", []),
}
# Narrow form: (its instruction set, its further flags). One that the compiler cannot build is left out.
FORMS = {
    "avx512_vnni": ("avx512", ["-mavx512vnni"]),
    "avx512_int8": ("avx512", []),
    "avx512_int16": ("avx512", []),
    "avx512_bf16": ("avx512", ["-mavx512bf16"]),
    "avx_vnni": ("avx2", ["-mavxvnni"]),
    "avx2_int8": ("avx2", []),
    "avx2_int16": ("avx2", []),
    "neon_i8mm": ("neon", ["-march=armv8.2-a+dotprod+i8mm"]),
    "neon_dot": ("neon", ["-march=armv8.2-a+dotprod"]),
    "neon_bf16": ("neon", ["-march=armv8.2-a+bf16"]),
}
NARROW_SOURCES = ("narrow_table.c", "quantise.c", "round.c", "winograd_int16.c")  # only the narrow forms have these
# The assembler may be older than the compiler, so this has the instruction, and not just its flag.
FORM_PROBE = """#include "fastops/form.h"
vec probe(const vec *a, const vec *b, vec sum) {
#if TAKES_SQUARES
    sum = vsquare_products(*a, *b, sum);
#endif
    return vproducts(a, b, sum);
}
int main(void) { return 0; }
"""
# No contraction: a result must not depend on which of two equal code paths the compiler chose to fuse.
# Python's own flags make integers wrap on Linux and macOS, but not on Windows.
C_FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fvisibility=hidden"]
WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
OPENMP_PROBE = """#include <omp.h>
int main(void) {
    int threads = 0;
#pragma omp parallel reduction(+ : threads)
    threads++;
    return _OPENMP + threads + omp_pause_resource_all(omp_pause_soft);
}
"""
NO_OPENMP = """fastops needs a C compiler with OpenMP 5.0, and this one cannot build a program with -fopenmp.
  Debian, Ubuntu:  apt-get install gcc   (or, for Clang: apt-get install libomp-dev)
  Fedora, RHEL:    dnf install gcc
To build for one thread only, set FASTOPS_NO_OPENMP=1."""
NO_LIBOMP = "fastops: libomp was not found, so this build has one thread. For all cores: brew install libomp"
NO_MINGW = """On Windows fastops needs MinGW-w64's GCC on the path, since Microsoft's compiler has no vector types.
  MSYS2:  pacman -S mingw-w64-ucrt-x86_64-gcc
  conda:  conda install -c conda-forge gcc"""

# Windows aligns the stack to 16 bytes, and GCC may spill wider vectors there as if they were aligned.
WINDOWS_FLAGS = ["-Wa,-muse-unaligned-vector-move"]
# libgomp goes into the extension: it then needs no DLL, and is nothing to Intel's runtime, beside which LLVM's aborts.
# host/system.c replaces the calls with which it waits, and ends a thread's helpers.
WRAPPED = ["sem_init", "sem_destroy", "sem_getvalue", "sem_post", "sem_trywait", "sem_wait"]
WRAPPED += ["pthread_mutex_lock", "pthread_key_create"]
WINDOWS_LINK_FLAGS = ["-static", "-s", *(f"-Wl,--wrap={name}" for name in WRAPPED), "-lsynchronization"]
# Two copies of libomp in one process crash on macOS, so one that a neighbour brings comes before any other.
NEIGHBOURS_LIBOMP = ["@loader_path/../../torch/lib", "@loader_path/../../sklearn/.dylibs", "@loader_path/../../../.."]


class OpenMP(NamedTuple):
    flags: list[str]
    link_flags: list[str]
    folder: str | None = None  # of libomp, if the compiler had to be told


def wanted(option: str) -> bool:
    return os.environ.get(f"FASTOPS_{option}", "0") not in ("", "0")


def unit_flags(isa: str, bits: int, table: str) -> list[str]:
    defines = [f'-DFO_ISA_HEADER="fastops/simd/{isa}.h"', f"-DFO_REAL_BITS={bits}", f"-DFO_TABLE=fo_{table}"]
    return [*INSTRUCTION_SETS[isa][1], *defines]


def kernel_table() -> str:
    """C for all kernels as one unit, which exports only the table of their KERNEL and RECORD declarations."""
    sources = sorted(path for path in Path("fastops/kernels").glob("*.c") if path.name not in NARROW_SOURCES)
    headers = sorted([*Path("fastops/kernels").glob("*.h"), *Path("include/fastops").glob("*.h")])
    text = "".join(path.read_text(encoding="utf-8") for path in [*headers, *sources])
    entries = ['{"operations", operation_names, 0, NULL}']
    entries += [f"RECORD_ENTRY({name})" for name in re.findall(r"^RECORD\((\w+)", text, re.MULTILINE)]
    entries += [f"ENTRY({name})" for name in re.findall(r"^KERNEL\((\w+)", text, re.MULTILINE)]
    includes = "".join(f'#include "{path.name}"\n' for path in sources)
    return f"""{includes}static const fo_kernel KERNELS[] = {{{", ".join(entries)}}};
const fo_table FO_TABLE = TABLE_OF(KERNELS);
"""


def openmp_choices() -> Iterator[OpenMP]:
    """Those to try. Apple's clang hides its OpenMP, and comes without libomp."""
    hidden = ["-Xpreprocessor", "-fopenmp"]

    def in_folders(headers: str, libraries: str, at_run_time: str) -> OpenMP:
        paths = [f"-Wl,-rpath,{folder}" for folder in [*NEIGHBOURS_LIBOMP, at_run_time]]
        return OpenMP([*hidden, f"-I{headers}"], [f"-L{libraries}", *paths, "-lomp"], libraries)

    if home := os.environ.get("FASTOPS_LIBOMP"):
        yield in_folders(f"{home}/include", f"{home}/lib", "@loader_path")
        sys.exit(f"FASTOPS_LIBOMP={home}, but no program can be built with a libomp from there")
    yield OpenMP(["-fopenmp"], ["-fopenmp"])
    homes = [sys.prefix, "/opt/homebrew/opt/libomp", "/usr/local/opt/libomp"]  # conda's, and Homebrew's usual two
    if shutil.which("brew"):
        homes.insert(1, subprocess.run(["brew", "--prefix", "libomp"], capture_output=True, text=True).stdout.strip())
    macports = "/opt/local/include/libomp", "/opt/local/lib/libomp"
    for headers, libraries in *((f"{home}/include", f"{home}/lib") for home in homes), macports:
        if os.path.exists(f"{headers}/omp.h"):
            yield in_folders(headers, libraries, libraries)
    yield OpenMP(hidden, ["-lomp"])


def share_libomp(extension: Path, folder: str) -> None:
    """Homebrew's and MacPorts' libomp call themselves by their paths, for which the loader would search nowhere."""
    library = f"{folder}/libomp.dylib"
    subprocess.run(["install_name_tool", "-change", library, "@rpath/libomp.dylib", extension], check=True)
    if os.environ.get("FASTOPS_LIBOMP"):
        shutil.copy(library, extension.parent)


def for_one_architecture(command: list[str]) -> list[str]:
    """A universal Python asks for two with -arch. Each needs its own kernels and libomp, so this machine's stays."""
    named = [name for flag, name in zip(command, command[1:]) if flag == "-arch"]
    if len(set(named)) < 2:
        return command
    rest = [word for before, word in zip(["", *command], command) if "-arch" not in (before, word)]
    return [*rest, "-arch", platform.machine() if platform.machine() in named else named[0]]


class BuildKernels(build_ext):
    """setuptools has no per-file flags, so the C sources are compiled here and handed to it as objects."""

    def finalize_options(self) -> None:
        super().finalize_options()
        if sys.platform == "win32":
            self.compiler = "mingw32"
            if not shutil.which(os.environ.get("CC", "gcc")):
                sys.exit(NO_MINGW)

    def can_build(self, source: str, flags: list[str], link_flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "probe.c")
            path.write_text(source)
            try:
                objects = self.compiler.compile([str(path)], output_dir=folder, extra_postargs=flags)
                self.compiler.link_executable(objects, "probe", output_dir=folder, extra_postargs=link_flags)
            except (CompileError, LinkError):
                return False
        return True

    def find_openmp(self, for_macos: bool) -> OpenMP:
        if not wanted("NO_OPENMP"):
            for openmp in openmp_choices():
                if self.can_build(OPENMP_PROBE, openmp.flags, openmp.link_flags):
                    return openmp
            if not for_macos:
                sys.exit(NO_OPENMP)
            print(NO_LIBOMP, file=sys.stderr)
        return OpenMP([], [])

    def buildable_forms(self, isas: list[str]) -> dict[str, list[str]]:
        """Each with the flags of its unit."""
        forms = {
            form: [*unit_flags(isa, 32, form), *own, f'-DFO_FORM_HEADER="fastops/forms/{form}.h"']
            for form, (isa, own) in FORMS.items()
            if isa in isas
        }
        return {form: flags for form, flags in forms.items() if self.can_build(FORM_PROBE, [*flags, "-Iinclude"], [])}

    def predefined_macros(self) -> list[str]:
        """They tell the architecture and the system. The compiler is asked, so that cross builds work."""
        return subprocess.check_output(
            [*self.compiler.compiler_so, "-dM", "-E", "-x", "c", os.devnull], text=True
        ).split()

    def build_extension(self, extension: Extension) -> None:
        for tool in "compiler_so", "linker_so", "linker_exe":
            self.compiler.set_executable(tool, for_one_architecture(getattr(self.compiler, tool)))
        if "ARCHFLAGS" in os.environ:  # on macOS, setuptools puts these back into every command
            os.environ["ARCHFLAGS"] = " ".join(for_one_architecture(os.environ["ARCHFLAGS"].split()))
        macros = self.predefined_macros()
        for_windows, for_macos = "_WIN32" in macros, "__APPLE__" in macros
        openmp = self.find_openmp(for_macos)
        sanitize = [*SANITIZERS, "-O1", "-g1", "-DFO_SANITIZE"] if wanted("SANITIZE") else []
        flags = C_FLAGS + WARNINGS + sanitize + ["-Werror"] * wanted("WERROR")
        if for_windows:
            flags += WINDOWS_FLAGS

        isas = [isa for isa, (macro, _) in INSTRUCTION_SETS.items() if macro in macros]
        table = Path(self.build_temp, "table.c")
        table.parent.mkdir(parents=True, exist_ok=True)
        table.write_text(kernel_table(), encoding="utf-8")
        flags += ["-iquote", "fastops/kernels"]
        jobs = [
            (f"{isa}_{bits}", [str(table)], flags + unit_flags(isa, bits, f"{isa}_{bits}"))
            for isa in isas
            for bits in (32, 64)
        ]
        forms = self.buildable_forms(isas)
        jobs += [(form, ["fastops/kernels/narrow_table.c"], flags + own) for form, own in forms.items()]
        defines = [f"-DFO_HAS_{form.upper()}" for form in forms]
        jobs.append(("host", sorted(glob("fastops/kernels/host/*.c")), flags + openmp.flags + defines))

        def compile_job(job: tuple[str, list[str], list[str]]) -> list[str]:
            name, sources, job_flags = job
            folder = os.path.join(self.build_temp, name)
            return self.compiler.compile(sources, folder, include_dirs=["include"], extra_postargs=job_flags)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            extension.extra_objects = [path for objects in pool.map(compile_job, jobs) for path in objects]
        extension.extra_compile_args = ["-O2", "-g0", *sanitize]
        extension.extra_link_args = openmp.link_flags + SANITIZERS * bool(sanitize)
        if for_windows:
            extension.extra_compile_args.append("-DMS_WIN64=")  # older Pythons define it only for Microsoft's compiler
            extension.extra_link_args += WINDOWS_LINK_FLAGS
        self.force = True  # a binary left in build/ may be from other headers, options or another compiler
        super().build_extension(extension)
        if for_macos and openmp.folder:
            share_libomp(Path(self.get_ext_fullpath(extension.name)), openmp.folder)


def native_extension() -> list[Extension]:
    import numpy
    from Cython.Build import cythonize

    native = Extension(
        "fastops._core.native",
        ["fastops/_core/native.pyx"],
        include_dirs=["include", numpy.get_include()],
        libraries=["m"],
        define_macros=[(name, "NPY_1_23_API_VERSION") for name in ("NPY_NO_DEPRECATED_API", "NPY_TARGET_VERSION")],
    )
    return cythonize([native], build_dir="build/cython")


if __name__ == "__main__":  # tests/kernels/test_build.py runs BuildKernels without Cython
    setup(ext_modules=native_extension(), cmdclass={"build_ext": BuildKernels})
