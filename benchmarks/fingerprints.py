"""Prints a digest of every benchmark case's pipelines, and one of its losses or outputs.

A change that should alter no behaviour leaves every line as it was:

    python benchmarks/fingerprints.py > after.txt
    FASTOPS_RELEASE=folder python benchmarks/fingerprints.py --library release > before.txt
"""

import argparse
import hashlib
import importlib
import warnings
from dataclasses import replace
from types import ModuleType

import numpy as np
from cases import SUITES, Case

PLANNED = {"plan": "train", "plan_step": "train_step", "plan_network": "network"}  # the step that each kind plans


def fingerprint(library: ModuleType, case: Case) -> str:
    library.fo.seed(0)
    pipelines, results = hashlib.sha256(), hashlib.sha256()
    with library.fo.profile() as report:
        for _, _, outputs in getattr(library, case.kind)(case):
            for output in outputs():
                results.update(np.ascontiguousarray(output).tobytes())
    for timing in report.timings:
        pipelines.update(repr(timing.primitive).encode())
    return f"{len(report.timings):5} primitives {pipelines.hexdigest()[:12]}, results {results.hexdigest()[:12]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=list(SUITES), help="by default, all")
    parser.add_argument("--library", choices=["fastops", "release"], default="fastops")
    arguments = parser.parse_args()
    library = importlib.import_module(f"libraries.use_{arguments.library}")
    library.start(2)
    warnings.simplefilter("ignore")
    for suite in arguments.suites:
        for case in SUITES[suite]:
            case = replace(case, kind=PLANNED.get(case.kind, case.kind))
            print(f"{fingerprint(library, case)}  {case.table}: {case.name}", flush=True)


if __name__ == "__main__":
    main()
