"""Moves everything that a program touches beside a page that cannot be touched."""

import ctypes
import mmap
import os

import numpy as np

from fastops._plan import arena, builder
from fastops._plan.buffer import FIRST_INPUT, FIXED, Buffer
from fastops._plan.program import Program
from fastops._run import cache
from fastops._support import symbolic

LIBC = None if os.name == "nt" else ctypes.CDLL(None)


def forbid(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if os.name == "nt":
        assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32()))  # PAGE_NOACCESS
    else:
        assert LIBC.mprotect(*page, 0) == 0


def guarded(nbytes, at_end):
    """Bytes that end at, or begin after, a page that cannot be touched. They start out as NaN."""
    size = -(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    block[:] = 255
    for offset in 0, mmap.PAGESIZE + size:
        forbid(block.ctypes.data + offset)
    return block[mmap.PAGESIZE + (size - nbytes if at_end else 0) :][:nbytes]


def guarded_like(array, at_end):
    """A dense array, copied with its strides."""
    copy = np.ndarray(array.shape, array.dtype, guarded(array.nbytes, at_end), strides=array.strides)
    copy[...] = array
    return copy


def forget_plans():
    for owner in filter(None, [each() for each in cache._caches.copy()]):
        owner.entries.clear()
        owner._families.clear()


def install(monkeypatch, at_end):
    """Returns a set that collects the names of the kernels that run."""
    seen, assemble, run, stack = set(), builder.Builder.assemble, Program.run, arena.stack

    def guarded_stack(storages, slot):
        for storage in storages:
            if not symbolic.is_symbolic(storage.nbytes):
                storage.fix(guarded(storage.nbytes, at_end))
        return stack([storage for storage in storages if storage.slot is None], slot)

    def guarded_assemble(b, outputs):
        moved = []  # weights and tables: (original, stand-in)
        for call in b.calls:
            for name, value in call.arguments.items():
                if isinstance(value, Buffer) and value.storage.slot == FIXED and value.storage.array.flags.c_contiguous:
                    original = value.storage.array
                    if not any(original is known for known, _ in moved):
                        moved.append((original, guarded_like(original, at_end)))
                    stand_in = next(copy for known, copy in moved if known is original)
                    call.arguments[name] = value._replace(storage=b.fixed(stand_in).storage)
        # Each temporary becomes an input, so that every run can make it at its own size.
        results = {y.storage for y in outputs if y}
        used = dict.fromkeys(x for call in b.calls for x in (*(storage for storage, _ in call.uses), call.scratch))
        temporaries = [x for x in used if x and x.slot is None and not x.saved and x not in results]
        for storage in temporaries:
            storage.slot, b.input_count = FIRST_INPUT + b.input_count, b.input_count + 1
        monkeypatch.setattr(arena, "place", lambda *_: 0)
        program = assemble(b, outputs)
        program.moved, program.temporaries, program.result_count = moved, temporaries, [*map(bool, outputs)]
        return program

    def guarded_run(program, inputs, workspace, out=None, is_timed=True):
        seen.update(primitive.kernel for primitive in program.primitives)
        for original, stand_in in program.moved:
            stand_in[...] = original
        is_arena = [array is not None and array.dtype == np.uint8 for array in inputs]
        inputs = [x if x is None or stays else guarded_like(x, at_end) for x, stays in zip(inputs, is_arena)]
        inputs += [guarded(symbolic.at(program.words)(storage.nbytes), at_end) for storage in program.temporaries]
        if out is None and program.result_count == [True]:
            out = guarded_like(program.layout(0).allocate(), at_end)
        outputs = run(program, tuple(inputs), workspace, out, is_timed)
        for original, stand_in in program.moved:
            if original.flags.writeable:
                original[...] = stand_in
        return tuple(None if output is None else output.copy(order="K") for output in outputs)

    monkeypatch.setattr(arena, "stack", guarded_stack)
    monkeypatch.setattr(builder.Builder, "assemble", guarded_assemble)
    monkeypatch.setattr(Program, "run", guarded_run)
    return seen
