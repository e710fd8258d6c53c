"""Data-parallel training over MPI. Importing this starts MPI."""

import os
import sys
import time
import warnings
from itertools import zip_longest
from types import TracebackType
from typing import Any

import numpy as np

from fastops import runtime
from fastops._core import native
from fastops._run.randomness import MaskStream
from fastops._support import checks, machine, system
from fastops.layers.base import Layer
from fastops.parameter import Parameter

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:  # mpi4py raises RuntimeError when it finds no MPI library
    raise ImportError(
        "fastops.distributed needs mpi4py and an MPI library: run `pip install mpi4py`, or install fastops with its "
        f'extra, as in `pip install ".[mpi]"`. On a machine without MPI, `pip install mpich` supplies one. ({error})'
    ) from error

__all__ = ["DataParallel"]

MESSAGE_ELEMENTS = 1 << 26  # MPI counts elements in 32 bits
# Where launchers say how many ranks they put on this machine: MPICH and Intel MPI, Open MPI, MVAPICH, Cray's.
LOCAL_RANKS = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", "PMI_LOCAL_SIZE")


class DataParallel:
    """Keeps one model alike on all ranks of `comm`, by default the whole job. Every rank makes every call.

    It copies rank 0's parameters and buffers to the others, gives each rank dropout masks and noise of its own,
    and shares a machine's cores among its ranks, unless a thread count was set.
    """

    def __init__(self, model: Layer, comm: Any = None) -> None:
        if not isinstance(model, Layer):
            raise TypeError(f"DataParallel: model must be a Layer, got {type(model).__name__}")
        if comm is not None and not isinstance(comm, MPI.Intracomm):
            raise TypeError(f"DataParallel: comm must be an mpi4py communicator, got {type(comm).__name__}")
        self.comm: Any = MPI.COMM_WORLD if comm is None else comm
        self.rank: int = self.comm.Get_rank()
        self.size: int = self.comm.Get_size()
        self._model = model
        self._flat: dict[np.dtype, np.ndarray] = {}
        self._check_models_agree()
        for array in model._live_state().values():
            for part in _messages(array.reshape(-1).view(np.uint8)):
                self.comm.Bcast(part)
        self._share_streams(list(model._mask_streams()))
        self._share_cores()

    def average_gradients(self, rows: int) -> None:
        """Makes each `grad` that of the whole batch. Call it between backward and step, with this rank's rows.

        A rank with no rows may skip forward and backward. Frozen parameters are left out, and get None.
        """
        problem = None
        try:
            with checks.blaming("average_gradients"):
                rows = checks.integer("rows", rows, 0, 2**40)
        except (TypeError, ValueError) as error:
            problem, rows = error, 0
        self._average_or_raise("average_gradients", self._model.parameters(), rows, problem)

    def _average_or_raise(self, caller: str, parameters: list[Parameter], rows: int, problem: Exception | None) -> None:
        """If any rank has a problem, all raise."""
        # One small message tells every rank what the large ones hold, and whether any rank must raise.
        trained = [p for p in parameters if p.requires_grad]
        layout = (
            hash(tuple((i, p.data.size, p.data.itemsize) for i, p in enumerate(parameters) if p.requires_grad)) >> 2
        )
        headers = np.empty((self.size, 3), np.int64)
        self.comm.Allgather(np.array([rows, problem is not None, layout], np.int64), headers)
        if headers[:, 1].any():
            raise problem or ValueError(f"{caller}: rank {headers[:, 1].argmax()} was given invalid rows or data")
        if (headers[:, 2] != layout).any():
            raise ValueError(f"{caller}: the ranks differ in their parameters, or in which of them are frozen")
        total = int(headers[:, 0].sum())
        for parameter in parameters:
            if not parameter.requires_grad:  # a rank that skipped backward, or accumulates, would step on an old one
                parameter.grad = None
        for dtype in checks.FLOAT32, checks.FLOAT64:
            self._average([p for p in trained if p.data.dtype == dtype], dtype, rows, total)

    def _average(self, parameters: list[Parameter], dtype: np.dtype, rows: int, total: int) -> None:
        if not parameters:
            return
        # The gradients end to end, and then for each the number of ranks that have it.
        ends = np.cumsum([p.data.size for p in parameters]).tolist()
        if len(self._flat.get(dtype, ())) != ends[-1] + len(parameters):
            self._flat[dtype] = np.empty(ends[-1] + len(parameters), dtype)
        flat = self._flat[dtype]
        views = [flat[end - p.data.size : end].reshape(p.data.shape) for p, end in zip(parameters, ends)]
        flat[ends[-1] :] = [p.grad is not None and (rows > 0 or total == 0) for p in parameters]
        for parameter, view in zip(parameters, views):
            if parameter.grad is None or rows == 0:
                view[...] = 0
            else:
                np.multiply(parameter.grad, rows / total, out=view)
        for part in _messages(flat):
            self.comm.Allreduce(MPI.IN_PLACE, part)
        for parameter, view, holders in zip(parameters, views, flat[ends[-1] :]):
            parameter.grad = view if holders else None

    def _share_streams(self, streams: list[MaskStream]) -> None:
        """Rank 0's checkpoint then holds every rank's random state."""
        for stream, snapshot in zip(streams, self.comm.bcast([stream.snapshot() for stream in streams])):
            stream.restore(snapshot)
            stream.state[2] = self.rank

    def _check_models_agree(self) -> None:
        mine = []
        for path, layer in self._model._walk():
            settings = {name: getattr(layer, name) for name in layer._settings}
            mine.append(f"layer {path!r}: {type(layer).__name__} {settings}")
        mine += [f"{key!r}: {array.dtype} {array.shape}" for key, array in self._model._live_state().items()]
        descriptions = self.comm.allgather(mine)
        for rank, theirs in enumerate(descriptions):
            for first, other in zip_longest(descriptions[0], theirs, fillvalue="nothing"):
                if first != other:
                    raise ValueError(
                        f"DataParallel: the models differ: rank 0 has {first}, but rank {rank} has {other}"
                    )

    def _share_cores(self) -> None:
        neighbours = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        cpus = machine.usable_cpus()
        known = neighbours.allgather(cpus)
        neighbours.Free()
        # Ranks outside `comm` cannot be asked, since they need not make this call.
        ranks = max(len(known), *(int(os.environ.get(name) or 0) for name in LOCAL_RANKS))
        if ranks > 1 and not runtime._user_chose_threads():
            launcher = system.cpus_of(os.getppid())
            threads = machine.share(cpus, known, ranks, launcher, runtime._quota)
            runtime._choose_threads(threads, f"DataParallel, as one of {ranks} ranks on this machine")
        if native.bound_cpus() and len(cpus) > 1 and known.count(cpus) > 1:
            warnings.warn(
                "DataParallel: OpenMP binds the threads of several ranks to the same cores. Unset OMP_PROC_BIND and "
                "OMP_PLACES, or give each rank cores of its own, as mpiexec's -bind-to does",
                stacklevel=3,
            )


def _messages(flat: np.ndarray) -> list[np.ndarray]:
    return [flat[start : start + MESSAGE_ELEMENTS] for start in range(0, len(flat), MESSAGE_ELEMENTS)]


def _abort_job(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """The other ranks would wait for this one for ever."""
    if not MPI.Is_initialized() or MPI.Is_finalized() or MPI.COMM_WORLD.Get_size() == 1:  # nobody waits
        _report_exception(kind, error, traceback)
        return
    try:
        print(f"rank {MPI.COMM_WORLD.Get_rank()} failed, and ends the job:", file=sys.stderr)
        _report_exception(kind, error, traceback)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.3)  # mpiexec drops the output that it has not yet passed on
    finally:
        MPI.COMM_WORLD.Abort(1)


_report_exception = sys.excepthook
sys.excepthook = _abort_job
