"""The narrow forms for tests: natively where this CPU has them, and else built against emulated.h.

FASTOPS_EMULATE=1 emulates them all. NEON's are only run natively, or under qemu by .ci/portability.
"""

import ctypes
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from helpers import ROOT, unavailable

from fastops._plan import forms
from fastops._support import system

EMULATED_BYTES = {"avx512_vnni": 64, "avx512_int8": 64, "avx512_bf16": 64, "avx_vnni": 32, "avx2_int8": 32}
INT16 = {"avx512_int16": "avx512_int8", "avx2_int16": "avx2_int8"}  # each with the form that it works beside
EMULATED_BYTES |= {name: EMULATED_BYTES[beside] for name, beside in INT16.items()}
NATIVE = {form.name: form for form in forms.built() if form.supported}
NAMES = [name for name in {**EMULATED_BYTES, **NATIVE} if name not in INT16]
BFLOAT16 = [name for name in NAMES if name.endswith("bf16")]
INT8 = [name for name in NAMES if name not in BFLOAT16]


@cache
def find(name, folder):
    """`folder` is shared by pytest's workers, so that each form is built once."""
    if name in NATIVE and not (name in EMULATED_BYTES and os.environ.get("FASTOPS_EMULATE")):
        return NATIVE[name]
    if not (shutil.which("gcc") and Path("/usr/include/simde").exists()):
        unavailable(f"needs a CPU with {name}, or gcc and libsimde-dev")
    library = folder / f"{name}.so"
    with system.alone_in(folder):
        if not library.exists():
            defines = dict(
                VECTOR_BYTES=EMULATED_BYTES[name], SIMDE_NO_INLINE=1, FO_REAL_BITS=32, FO_TABLE="table",
                FO_ISA_HEADER='"emulated.h"', FO_FORM_HEADER=f'"fastops/forms/{name}.h"',
            )  # fmt: skip
            flags = ["-Og", "-std=gnu11", "-ffp-contract=off", "-w", "-fPIC", "-shared", "-Iinclude", "-Itests/support"]
            flags += [f"-D{key}={value}" for key, value in defines.items()]
            subprocess.run(["gcc", *flags, "fastops/kernels/narrow_table.c", "-o", library], cwd=ROOT, check=True)
    address = ctypes.addressof(ctypes.c_int.in_dll(ctypes.CDLL(library), "table"))
    precision = "bfloat16" if name in BFLOAT16 else "int16" if name in INT16 else "int8"
    return forms.Form(name, "generic", precision, True, True, address)
