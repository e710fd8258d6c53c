"""Describes a model file, ours or ONNX, and times it beside ONNX Runtime where that is installed.

    python examples/serve.py model.onnx --free 1 128

The inputs are random numbers; integers and bools are ones.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import fastops as fo

ROUNDS = 5


def example_inputs(model: Any, free: list[int]) -> list[np.ndarray]:
    rng, inputs = np.random.default_rng(0), []
    for port in model.inputs:
        if port.shape is None:
            raise ValueError(f"the file does not say how many axes the input {port.name!r} has")
        sizes = iter(free)
        shape = [next(sizes, free[-1]) if size is None else size for size in port.shape]
        inputs.append(np.array(rng.normal(size=shape) if port.dtype.kind == "f" else np.ones(shape), port.dtype))
    return inputs


def print_slowest(run: Callable[[], Any], count: int) -> None:
    with fo.profile() as report:
        for _ in range(ROUNDS):
            run()
    timings, total = sorted(report.timings, key=lambda each: -each.seconds), sum(t.seconds for t in report.timings)
    print(f"\nthe slowest of {len(timings)} primitives:")
    for primitive, calls, seconds in timings[:count]:
        print(f"{seconds / calls * 1e3:9.3f} ms {seconds / total:6.1%}  {primitive}")


def in_onnxruntime(path: Path, model: Any, inputs: list[np.ndarray]) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = fo.get_num_threads(), 3
    with tempfile.TemporaryDirectory() as folder:
        if path.suffix.lower() != ".onnx":
            fo.export(path := Path(folder, "model.onnx"), model, *inputs)
        session = onnxruntime.InferenceSession(path, options)
    feed = {port.name: x for port, x in zip(model.inputs, inputs)}
    return lambda: session.run(None, feed)


def median_seconds(run: Callable[[], Any], duration: float) -> float:
    time.sleep(0.1)  # until the other library's threads have stopped spinning
    times, end = [], time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < end:
        begin = time.perf_counter()
        run()
        times.append(time.perf_counter() - begin)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="a file from fastops.export, or any ONNX file")
    parser.add_argument(
        "--free", type=int, nargs="+", default=[1, 64], metavar="SIZE",
        help="the sizes of each input's free axes, in order; the last one repeats (default: 1 64)",
    )  # fmt: skip
    parser.add_argument("--slowest", type=int, default=10, help="how many primitives to list")
    parser.add_argument("--seconds", type=float, default=1.0, help="for which each library is timed")
    arguments = parser.parse_args()
    try:
        model = fo.load_model(arguments.path)
        print(model)
        predict, inputs = fo.freeze(model), example_inputs(model, arguments.free)
        results = predict(*inputs)
    except (OSError, ValueError, IndexError, ImportError) as error:
        raise SystemExit(f"serve.py: {error}") from None
    results = results if isinstance(results, tuple) else (results,)
    print(f"\nfor inputs of {[x.shape for x in inputs]} it gives {[y.shape for y in results]}")
    runs = {"fastops": lambda: predict(*inputs)}
    print_slowest(runs["fastops"], arguments.slowest)

    print()
    if find_spec("onnxruntime") is None:
        print("ONNX Runtime is not installed")
    else:
        try:
            theirs = (run := in_onnxruntime(arguments.path, model, inputs))()
        except Exception as error:  # its errors have no other base
            print(f"ONNX Runtime cannot run it: {error}")
        else:
            runs["ONNX Runtime"] = run
            gaps = [np.abs(np.subtract(a, b, dtype=float)).max(initial=0) for a, b in zip(results, theirs)]
            print(f"largest difference from ONNX Runtime: {max(gaps):.2g}")
    rounds = [[median_seconds(run, arguments.seconds / ROUNDS) for run in runs.values()] for _ in range(ROUNDS)]
    for name, seconds in zip(runs, np.median(rounds, 0)):
        print(f"{name}: {seconds * 1e3:.3f} ms a call on {fo.get_num_threads()} threads")


if __name__ == "__main__":
    main()
