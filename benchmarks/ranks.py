"""A data-parallel step on two one-thread ranks. Run as a script under mpiexec, it is one rank."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import cases
import numpy as np

ROWS = 64  # a rank
WHOLE = dataclasses.replace(cases.SUITES["mlp"][1], sizes=(cases.mlp(784, 256, 128, 10), (2 * ROWS, 784)))


def _median_seconds(step: Callable[[], Any]) -> float:
    """A fixed number of calls, since all ranks must make the same."""
    times = []
    for _ in range(400):
        begin = perf_counter()
        step()
        times.append(perf_counter() - begin)
    return statistics.median(times[100:])


def _fastops_rank(rank: int, x: np.ndarray, labels: np.ndarray, _: str) -> dict[str, Any]:
    from libraries.use_fastops import model_of

    import fastops as fo
    from fastops.distributed import DataParallel

    fo.set_num_threads(1)
    model = model_of(WHOLE)
    group, optimizer = DataParallel(model), fo.Adam(model.parameters())

    def step() -> float:
        loss, grad = fo.cross_entropy(model(x), labels)
        model.backward(grad, need_dx=False)
        group.average_gradients(len(x))
        optimizer.step()
        return loss

    losses = [step(), step()]
    return dict(
        losses=losses, step=_median_seconds(step), exchange=_median_seconds(lambda: group.average_gradients(len(x)))
    )


def _torch_rank(rank: int, x: np.ndarray, labels: np.ndarray, folder: str) -> dict[str, Any]:
    import torch
    from libraries import use_torch

    use_torch.start(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(use_torch.model_of(WHOLE), gradient_as_bucket_view=True)
    optimizer, inputs, targets = torch.optim.Adam(model.parameters(), fused=True), torch.tensor(x), torch.tensor(labels)

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    result = dict(losses=[step(), step()], step=_median_seconds(step))
    torch.distributed.barrier()
    return result


def _launch(library: str) -> dict[str, Any]:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # the mpich wheel's mpiexec
    with tempfile.TemporaryDirectory() as folder:
        command = ["mpiexec", "-n", "2", sys.executable, __file__, library, folder]
        return json.loads(subprocess.check_output(command, env={**os.environ, "PATH": path}))


def table() -> str:
    from libraries import use_fastops
    from report import duration, markdown

    import fastops as fo

    fo.set_num_threads(2)
    single, rounds = next(use_fastops.train(WHOLE))[1], []
    for _ in range(3):
        ours, theirs = _launch("fastops"), _launch("torch")
        np.testing.assert_allclose(ours["losses"], theirs["losses"], rtol=1e-3)
        rounds.append([ours["step"], theirs["step"], _median_seconds(single), ours["exchange"]])
    times = np.median(rounds, 0)
    names = [
        "fastops, two one-thread ranks", "PyTorch DistributedDataParallel over gloo, two one-thread ranks",
        f"fastops, one two-thread process with all {2 * ROWS} rows", "`average_gradients` alone",
    ]  # fmt: skip
    rows = [[name, duration(seconds), f"{seconds / times[0]:.2f}"] for name, seconds in zip(names, times)]
    return markdown(
        f"Data-parallel step: 784-256-128-10, {ROWS} rows a rank", ["Setting", "Time", "Against the first"], rows
    )


def _be_a_rank(library: str, folder: str) -> None:
    rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    x, labels = (array[rank * ROWS : (rank + 1) * ROWS] for array in WHOLE.batch())
    result = {"fastops": _fastops_rank, "torch": _torch_rank}[library](rank, x, labels, folder)
    if rank == 0:
        print(json.dumps(result), flush=True)
    if library == "torch":
        os._exit(0)  # now and then gloo's threads abort an interpreter that is shutting down


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
