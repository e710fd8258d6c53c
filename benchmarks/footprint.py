"""Peak memory, time to the first prediction, and installed size. As a script, it is the process that is measured."""

import importlib
import importlib.metadata
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import texts
from cases import SUITES

TRAINERS, SERVERS = ["fastops", "torch"], ["onnxruntime", "openvino"]


def memory(field: str) -> float:
    """VmRSS (now) or VmHWM (the peak) of this process, in MB."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1.024e-3


def _fresh_process(*arguments: Any) -> list[float]:
    """Seconds to the first result, MB after the import, and peak MB."""
    begin = time.time()
    output = subprocess.check_output([sys.executable, "-W", "ignore", __file__, *map(str, arguments)], text=True)
    finished, *megabytes = map(float, output.split())
    return [finished - begin, *megabytes]


def _installed_megabytes(*names: str) -> float:
    """With all that it needs at run time, NumPy too."""
    pending, paths = [*names, "numpy"], set()
    seen = set(pending)
    while pending:
        try:
            distribution = importlib.metadata.distribution(pending.pop())
        except importlib.metadata.PackageNotFoundError:  # needed on other platforms only
            continue
        paths |= {Path(str(file.locate())) for file in distribution.files or ()}
        needed = {re.split(r"[^\w.-]", line)[0] for line in distribution.requires or () if "extra" not in line} - seen
        pending, seen = pending + list(needed), seen | needed
    return sum(path.stat().st_size for path in paths if path.is_file()) / 1e6


def tables(workers: dict[str, Any], threads: int) -> str:
    from report import NAMES, duration, markdown

    libraries, training, serving = [name for name in TRAINERS + SERVERS if name in workers], [], []
    trainers = [name for name in libraries if name in TRAINERS]
    for index in 0, 2, 3, 8:
        measured = [_fresh_process(name, threads, "cnn", index) for name in trainers]
        training.append(
            [SUITES["cnn"][index].name, *(f"{peak:.0f} MB ({peak - base:.0f})" for _, base, peak in measured)]
        )
    with tempfile.TemporaryDirectory() as folder:
        for index, case in enumerate(SUITES["serve"][:4]):
            row, paths = [case.name], {name: str(Path(folder, name)) for name in libraries}
            for name, path in paths.items():
                workers[name]("export", case, path)
            rounds = [[_fresh_process(n, threads, "serve", index, path) for n, path in paths.items()] for _ in range(9)]
            for runs in zip(*rounds):
                seconds, _, peak = map(statistics.median, zip(*runs))
                row.append(f"{duration(seconds)}, {peak:.0f} MB")
            serving.append(row)
    serving.append(["Installed, with dependencies", *(f"{_installed_megabytes(name):.0f} MB" for name in libraries)])
    return "\n".join(
        [
            markdown(
                "Peak memory in training",
                ["Case", *map(NAMES.__getitem__, trainers)],
                training,
                "In brackets: the part that came after the import. PyTorch is eager.",
            ),
            markdown(
                "Process start to first prediction, and peak memory",
                ["Case", *map(NAMES.__getitem__, libraries)],
                serving,
                "Each loads a file of its own format, and OpenVINO one of ONNX. PyTorch is eager.",
            ),
        ]
    )


def text_table(libraries: Iterable[str], threads: int) -> str:
    from report import NAMES, duration, markdown

    folders = {name: texts.onnx_folder() for name in libraries if name in SERVERS}
    folders = {"fastops": texts.checkpoint_folder(), **folders}
    corpus, rows = Path(texts.CACHE, "corpus.txt"), []
    corpus.parent.mkdir(parents=True, exist_ok=True)
    corpus.write_text("\n".join(texts.Load(1000, 1000).calls()[0]))
    rounds = [[_fresh_process(name, threads, "text", corpus, path) for name, path in folders.items()] for _ in range(5)]
    for name, runs in zip(folders, zip(*rounds)):
        seconds, *peaks = map(statistics.median, zip(*runs))
        installed = _installed_megabytes(name, "tokenizers", "huggingface_hub")
        rows.append([NAMES[name], duration(seconds), *(f"{size:.0f} MB" for size in (*peaks, installed))])
    header = ["Library", "Process start to first vector", "Peak memory by then", "After 1,000 glosses", "Installed"]
    note = "From a folder; ONNX Runtime has its optimised file. Installed sizes include tokenizers and huggingface_hub."
    return markdown("MiniLM-L6: start-up, memory and size", header, rows, note)


def _embed(module: Any, corpus: str, folder: str) -> None:
    *_, make = module.embedders(folder).values()
    (embed := make())(["the first"])
    finished, first_peak = time.time(), memory("VmHWM")
    embed(Path(corpus).read_text().splitlines())
    print(finished, first_peak, memory("VmHWM"))


def _be_measured(library: str, threads: str, suite: str, index: str, *path: str) -> None:
    module = importlib.import_module(f"libraries.use_{library}")
    module.start(int(threads))
    if suite == "text":
        _embed(module, index, *path)
        return
    case, base = SUITES[suite][int(index)], memory("VmRSS")
    _, step, _ = next(getattr(module, case.kind)(case, *path))
    step()
    finished = time.time()
    for _ in range(5):
        step()
    print(finished, base, memory("VmHWM"))


if __name__ == "__main__":
    _be_measured(*sys.argv[1:])
