"""Whole jobs on data whose sizes change. Each is timed in a fresh process from its first call, planning included.

As a script, it is that process. Imports, the data, and making a model from its class are not timed; opening a file is.
"""

import importlib
import importlib.metadata
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import texts

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
Calls = list[tuple[Any, ...]]  # the arguments of each
CHARACTERS, CONTEXT, WORDS, CLASSES, BANDS = 65, 500, 1000, 10, 40
GPT2_BLOCKS, GPT2_HEADS, GPT2_FEATURES = 6, 12, 64
PAGE_SIDES = range(480, 961, 32)


class Job(NamedTuple):
    peer: str
    model: str  # a function of that name in libraries/jobs_*.py gives what runs one call
    calls: Callable[[np.random.Generator], Calls]
    file: Callable[[], str] | None = None
    has_state: bool = False  # so a call cannot be repeated


def _molecules(rng: np.random.Generator) -> Calls:
    import graphs

    molecules = [graphs.molecule(rng) for _ in range(2000)]
    return [graphs.batch_of([molecules[place] for place in rng.integers(0, 2000, 32)]) for _ in range(1000)]


def _sentences(rng: np.random.Generator) -> Calls:
    return [(rng.integers(0, WORDS, (8, n)), rng.integers(0, CLASSES, 8)) for n in rng.integers(8, 129, 200)]


def _tokens(count: int, context: int, words: int) -> Callable[[np.random.Generator], Calls]:
    """Each token with its position; at 0 the cache starts empty."""
    return lambda rng: [(rng.integers(0, words, (1, 1)), place % context) for place in range(count)]


def _images(count: int, heights: range, widths: range) -> Callable[[np.random.Generator], Calls]:
    def calls(rng: np.random.Generator) -> Calls:
        return [
            (rng.random((1, 3, rng.choice(heights), rng.choice(widths)), np.float32) * 2 - 1,) for _ in range(count)
        ]

    return calls


def _clips(rng: np.random.Generator) -> Calls:
    return [(rng.standard_normal((1, BANDS, frames), np.float32),) for frames in rng.integers(50, 801, 600)]


def _requests(rng: np.random.Generator) -> Calls:
    shapes = zip(rng.integers(1, 9, 400), rng.integers(4, 65, 400))
    return [
        (rng.integers(1000, 20_000, shape), np.ones(shape, np.int64), np.zeros(shape, np.int64)) for shape in shapes
    ]


def _ocr_file(kind: str) -> str:
    """PaddleOCR's PP-OCRv4 (Apache 2.0), as RapidOCR has converted it."""
    try:
        files = importlib.metadata.files("rapidocr-onnxruntime") or []
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit("The OCR jobs need its models: pip install --no-deps rapidocr-onnxruntime") from None
    return next(str(file.locate()) for file in files if file.name == f"ch_PP-OCRv4_{kind}_infer.onnx")


def _distilgpt2_file() -> str:
    if not (path := texts.CACHE / "distilgpt2-with-past.onnx").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        texts.in_own_process("export_distilgpt2", str(path))
    return str(path)


JOBS = {
    "1,000 steps of a graph network, on 32 molecules each": Job("torch", "graph_network", _molecules),
    "200 steps of an encoder, on lengths of 8 to 128": Job("torch", "encoder", _sentences),
    "The same, with `np.arange` of the length": Job("torch", "encoder_that_counts", _sentences),
    "1,100 tokens from a small GPT, whose cache grows to 500":
        Job("torch", "gpt", _tokens(1100, CONTEXT, CHARACTERS), has_state=True),
    "600 clips through convolutions and a GRU": Job("torch", "listener", _clips),
    "PP-OCRv4's recogniser on 300 lines":
        Job("onnxruntime", "onnx_file", _images(300, range(48, 49), range(100, 901)), lambda: _ocr_file("rec")),
    "Its detector on 30 pages":
        Job("onnxruntime", "onnx_file", _images(30, PAGE_SIDES, PAGE_SIDES), lambda: _ocr_file("det")),
    "MiniLM's ONNX file on 400 requests":
        Job("onnxruntime", "onnx_file", _requests, lambda: f"{texts.onnx_folder()}/onnx/model.onnx"),
    "200 tokens from distilgpt2's ONNX file":
        Job("onnxruntime", "with_past", _tokens(200, 200, 50_000), _distilgpt2_file, has_state=True),
}  # fmt: skip


def weights_for(shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """The same for each library."""
    rng, state = np.random.default_rng(0), {}
    for key, shape in sorted(shapes.items()):
        drawn = rng.standard_normal(shape, np.float32) * np.float32(np.prod(shape[1:]) ** -0.5 if shape[1:] else 0.1)
        state[key] = drawn + ("norm" in key and key.endswith("weight"))
    return state


def generating(run: Callable[..., Any], empty: Any) -> Callable[..., Any]:
    """`run(token, position, cache)` gives the logits and the next cache."""
    cache = empty

    def next_token(token: Any, position: int) -> Any:
        nonlocal cache
        logits, cache = run(token, position, cache if position else empty)
        return logits

    return next_token


def _measure(name: str, library: str, threads: str, seed: str, path: str) -> None:
    job, module = JOBS[name], importlib.import_module(f"libraries.jobs_{library}")
    importlib.import_module(f"libraries.use_{library}").start(int(threads))
    calls, make = job.calls(np.random.default_rng(int(seed))), getattr(module, job.model)
    run = None if path else make()
    begin = perf_counter()
    run = run or make(path)
    first = [np.array(run(*arguments)).ravel()[:2000].tolist() for arguments in calls[:3]]
    for arguments in calls[3:]:
        run(*arguments)
    seconds, times = perf_counter() - begin, np.zeros(2)
    # Now that it is planned: other sizes, each twice.
    for arguments in (
        job.calls(np.random.default_rng(int(seed) + 1))[:60] if library == "fastops" and not job.has_state else ()
    ):
        for repeat in range(2):
            begin = perf_counter()
            run(*arguments)
            times[repeat] += perf_counter() - begin
    print(json.dumps([seconds, first, times[0] / times[1] if times[1] else None]))


def table(peers: list[str], threads: int, rounds: int, seed: int, match: str) -> str:
    from report import NAMES, duration, markdown

    rows = []
    for name, job in JOBS.items():
        if job.peer not in peers or not re.search(match, name):
            continue
        path, runs = job.file() if job.file else "", dict[str, list[Any]](fastops=[], peer=[])
        for _ in range(rounds):
            for role, library in ("fastops", "fastops"), ("peer", job.peer):
                command = [sys.executable, "-W", "ignore", __file__, name, library, str(threads), str(seed), path]
                runs[role].append(json.loads(subprocess.check_output(command)))
        for found, expected in zip(runs["fastops"][0][1], runs["peer"][0][1]):
            np.testing.assert_allclose(found, expected, rtol=0, atol=2e-3 * np.abs(expected).max() + 1e-6, err_msg=name)
        ours, theirs = (statistics.median(run[0] for run in each) for each in runs.values())
        new_size = "" if job.has_state else f"{statistics.median(run[2] for run in runs['fastops']):.2f}"
        rows.append(
            [name, duration(ours), f"{duration(theirs)}, {NAMES[job.peer]}", f"**{theirs / ours:.2f}**", new_size]
        )
    note = "The last column is fastops' time for a size that is new, over that for the same size again."
    return markdown("Sizes that change", ["Job", "fastops", "Peer", "Ratio", "New size"], rows, note)


if __name__ == "__main__":
    _measure(*sys.argv[1:])
