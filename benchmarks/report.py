"""Tables in Markdown, and the chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cases import Case

NAMES = {
    "fastops": "fastops", "float32": "in float32", "numpy": "NumPy", "torch": "PyTorch", "jax": "JAX",
    "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "sklearn": "scikit-learn", "release": "earlier release",
}  # fmt: skip


class Result(NamedTuple):
    case: Case
    seconds: dict[str, float]  # by library
    modes: dict[str, str]
    cosines: dict[str, float]  # in a lower precision, to our results in float32
    skipped: float = 0  # the share of our multiply-adds that had a zero and were left out, on real data

    @property
    def rival(self) -> str | None:
        return min(
            (name for name in self.seconds if name not in ("fastops", "float32")),
            key=self.seconds.__getitem__,
            default=None,
        )

    @property
    def ratio(self) -> float:
        return self.seconds[self.rival] / self.seconds["fastops"] if self.rival else float("nan")


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def markdown(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]], note: str = "") -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"### {title}", "", *lines, *(["", note] if note else []), ""])


def by_table(results: Sequence[Result]) -> dict[str, list[Result]]:
    tables: dict[str, list[Result]] = {}
    for result in results:
        tables.setdefault(result.case.table, []).append(result)
    return tables


def speed_table(title: str, results: list[Result], peak_flops: float, peak_bytes: float) -> str:
    libraries = [name for name in NAMES if any(name in result.seconds for result in results)]
    rows = []
    for result in results:
        case, ours = result.case, result.seconds["fastops"]
        moved = case.elements_moved * np.dtype(case.dtype).itemsize
        share = f"{case.flops / ours / peak_flops:.0%} FMA" if case.flops and not case.precision else ""
        if moved >= 64 << 20:  # smaller arrays come from the cache
            share = f"{moved / ours / peak_bytes:.0%} memory"
        ratio = f"{result.ratio:.2f}" if result.rival else ""
        gain = f"{result.seconds['float32'] / ours:.2f}" if case.precision else ""
        cosines = ", ".join(f"{result.cosines[name]:.4f}" for name in libraries if name in result.cosines)
        times = [duration(result.seconds[name]) if name in result.seconds else "" for name in libraries]
        skipped = f"{result.skipped:.0%}" if result.skipped else ""
        rows.append([case.name, *times, gain, ratio, skipped, cosines, share, result.modes.get(result.rival or "", "")])
    ratios = [result.ratio for result in results if result.rival]
    note = f"Geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}." if ratios else ""
    header = [
        "Case",
        *map(NAMES.__getitem__, libraries),
        "Gain",
        "Ratio",
        "Zeros skipped",
        "Cosines",
        "Share of peak",
        "Fastest peer's mode",
    ]
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return markdown(title, [header[i] for i in used], [[row[i] for i in used] for row in rows], note)


def ratios_in(folder: Path) -> dict[str, list[float]]:
    """By their titles, the ratios of every table that a run has left there."""
    tables: dict[str, list[float]] = {}
    for path in sorted(folder.glob("*.md")):
        for section in path.read_text(encoding="utf-8").split("### ")[1:]:
            title, *lines = section.splitlines()
            header, _, *rows = [
                [cell.strip(" *") for cell in line.split("|")] for line in lines if line.startswith("|")
            ]
            if "Ratio" in header:
                cells = [row[header.index("Ratio")] for row in rows]
                tables.setdefault(title, []).extend(float(cell) for cell in cells if cell)
    return {title: ratios for title, ratios in tables.items() if ratios}


def chart(tables: dict[str, list[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.4 + 0.3 * len(tables)), layout="constrained")
    axes = figure.subplots()
    for row, ratios in enumerate(tables.values()):
        first = row == 0
        axes.plot(ratios, [row] * len(ratios), "o", color="tab:blue", alpha=0.45, label="one case" if first else None)
        mean = statistics.geometric_mean(ratios)
        axes.plot(
            mean, row, "|", color="black", markersize=18, markeredgewidth=2, label="geometric mean" if first else None
        )
    axes.axvline(1, color="tab:red", linewidth=1)
    axes.set(
        xscale="log",
        xlabel="fastest peer's time ÷ fastops's time (right of the red line: fastops is faster)",
        title=title,
    )
    axes.set_yticks(range(len(tables)), list(tables))
    axes.set_ylim(len(tables) - 0.5, -0.5)
    axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
    axes.minorticks_off()
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
