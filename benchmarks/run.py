"""Times fastops beside its peers, and writes tables and a chart. docs/performance.md gives the method."""

import argparse
import dataclasses
import os
import platform
import re
from contextlib import ExitStack
from pathlib import Path

EXTRA_SUITES = ["jobs", "clients", "threads", "cores", "footprint", "text-footprint", "guest", "mpi"]
SPEED_SUITES = [
    "fc",
    "products",
    "softplus",
    "fsp",
    "mlp",
    "step",
    "models",
    "layers",
    "programs",
    "functions",
    "sklearn",
    "plan",
    "conv",
    "cnn",
    "serve",
    "trained",
    "onnx",
    "attention",
    "text",
    "precision",
    "overhead",
]
SWEEPS = ["shapes", "convs", "axes"]
PEERS = ["numpy", "torch", "jax", "onnxruntime", "openvino", "sklearn"]
# What holds each peer's libraries to AVX2, when FASTOPS_ISA holds fastops to it.
# ONNX Runtime has no such switch, and JAX's matrix products ignore theirs.
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell", "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    # torch.compile's cache does not tell the instruction sets apart, and gives wrong results if they share it.
    "TORCHINDUCTOR_CACHE_DIR": os.path.expanduser("~/.cache/fastops/torch-avx2"),
}  # fmt: skip


def parse_arguments() -> argparse.Namespace:
    suites, cores = SPEED_SUITES + SWEEPS + EXTRA_SUITES, len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(suites)}; by default all")
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "release"], default=PEERS)
    parser.add_argument("--threads", type=int, choices=range(1, cores + 1), default=cores)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--precision", choices=["int8", "bfloat16"], help="only the cases that take it, and with it")
    parser.add_argument("--match", default="", help="only the cases whose name matches this regular expression")
    parser.add_argument("--seed", type=int, default=0, help=f"of the shapes in jobs, {', '.join(SWEEPS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.1, help="of one library's turn in a round")
    parser.add_argument("--output", type=Path, default=Path("results"), help="for a page a suite, and a chart of all")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"unknown suites {sorted(unknown)}; choose from {suites}")
    arguments.suites = arguments.suites or suites
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # Before any library loads; the workers inherit all of it. These two would hold OpenBLAS to older kernels.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    if os.environ.get("FASTOPS_ISA") == "avx2":
        os.environ.update(AVX2_ONLY)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])

    import cases
    import clients
    import compare
    import footprint
    import guest
    import jobs
    import peaks
    import ranks
    import report
    import simulator
    from tqdm import tqdm
    from worker import Worker

    suites = cases.SUITES | cases.sweep_suites(arguments.seed)
    limits = peaks.Peaks(arguments.dtype)
    with ExitStack() as stack:
        workers = {}
        for library in ["fastops", *arguments.peers]:
            workers[library] = Worker(library, arguments.threads)
            stack.callback(workers[library].close)
        stack.callback((plain := Worker("fastops", arguments.threads)).close)
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        machine = f"{model[1] if model else platform.machine()}, {arguments.threads} threads, {arguments.dtype}"
        versions = ", ".join(f"{report.NAMES[name]} {worker.version}" for name, worker in workers.items())
        everyone = {**workers, "float32": plain}
        disagreements: list[str] = []

        def speed_tables(suite: str) -> str:
            chosen = [case for case in suites[suite] if re.search(arguments.match, case.name)]
            if arguments.precision:
                chosen = cases.allowing(arguments.precision, [case for case in chosen if not case.precision])
            results, untimed = [], []
            for case in tqdm(chosen, suite, unit="case"):
                case = dataclasses.replace(case, dtype=arguments.dtype)
                try:
                    results.append(compare.measure(case, everyone, arguments.rounds, arguments.seconds))
                except AssertionError as disagreement:  # either library may be the one that is wrong
                    tqdm.write(str(disagreement))
                    untimed.append(f"{case.table}: {case.name}")
                limits.update()
            disagreements.extend(untimed)
            tables = [
                report.speed_table(*table, limits.flops, limits.bytes) for table in report.by_table(results).items()
            ]
            return "\n".join([*tables, *(f"Not timed, since its results disagree: {name}\n" for name in untimed)])

        extras = {
            "jobs": lambda: jobs.table(
                arguments.peers, arguments.threads, arguments.rounds, arguments.seed, arguments.match
            ),
            "clients": lambda: clients.tables(arguments.threads, arguments.rounds, arguments.match),
            "threads": lambda: guest.scaling_table(arguments.threads),
            "cores": lambda: simulator.table(arguments.threads),
            "footprint": lambda: footprint.tables(workers, arguments.threads),
            "text-footprint": lambda: footprint.text_table(workers, arguments.threads),
            "guest": guest.table,
            "mpi": ranks.table,
        }
        arguments.output.mkdir(parents=True, exist_ok=True)
        for suite in arguments.suites:
            tables = extras[suite]() if suite in extras else speed_tables(suite)
            peak = f"Measured peaks: {limits.flops / 1e9:.0f} GFLOP/s and {limits.bytes / 1e9:.0f} GB/s."
            page = f"{machine}. {versions}.\n{peak}\n\n{tables}"
            (arguments.output / f"{suite}.md").write_text(page, encoding="utf-8")
            print(page, flush=True)

    if ratios := report.ratios_in(arguments.output):
        report.chart(ratios, machine, arguments.output / "benchmarks.png")
    if disagreements:
        raise SystemExit("\n".join(["These were not timed, since their results disagree:", *disagreements]))


if __name__ == "__main__":
    main()
