"""The benchmark's table and plot."""

import importlib
from pathlib import Path
from typing import Any

Result = dict[str, Any]


def table(results: list[Result]) -> str:
    rivals = list(dict.fromkeys(name for r in results for name in r["rival_microseconds"]))
    head = ["workload", "dtype", "batch", "length", "k", "result", "time us", "GB/s", "of floor"]
    clocked = {name for r in results for name in r["clock_microseconds"]}
    lines = [[*head, "peak MB", *(f"vs {name}" + "*" * (name in clocked) for name in rivals)]]
    for r in results:
        time = r["microseconds"]
        lines.append(
            [str(r[name]) for name in head[:5]]
            + [
                ("close" if r["workload"] == "training" else "exact") if r["right"] else "WRONG",
                f"{time:.1f}",
                f"{r['gigabytes_per_second']:.1f}",
            ]
            + [f"{r['floor_microseconds'] / time:.0%}", f"{r['peak_bytes'] / 1e6:.0f}"]
            + [
                f"{theirs / r['clock_microseconds'].get(name, time):.2f}x"
                if (theirs := r["rival_microseconds"].get(name))
                else "-"
                for name in rivals
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)
    return text + "\n* No graph can hold it, so both sides are timed by the clock." * bool(clocked)


def _figure(**options: Any) -> Any:
    try:
        return importlib.import_module("matplotlib.figure").Figure(**options)
    except ImportError as error:
        raise ImportError("--plot needs matplotlib: install the [plot] extra") from error


def check_plot(path: Path) -> None:
    formats = _figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot {path} must end in an image format, such as .png, .svg or .pdf")


def plot(results: list[Result], title: str, path: Path) -> None:
    """Effective bandwidth, the input's bytes over the time: a panel for each workload."""
    workloads = list(dict.fromkeys(r["workload"] for r in results))
    figure = _figure(figsize=(10, 4 * len(workloads)), layout="constrained")
    for axes, workload in zip(
        figure.subplots(len(workloads), squeeze=False)[:, 0], workloads, strict=True
    ):
        cells = [r for r in results if r["workload"] == workload]
        times = {"deepselect_cupy": [r["microseconds"] for r in cells]}
        times |= {
            name: [r["rival_microseconds"].get(name) for r in cells]
            for name in cells[0]["rival_microseconds"]
            if not any(name in r["clock_microseconds"] for r in cells)
        }
        sizes = [r["gigabytes_per_second"] * r["microseconds"] for r in cells]
        width = 0.8 / len(times)
        for i, (name, spans) in enumerate(times.items()):
            heights = [size / span if span else 0 for size, span in zip(sizes, spans, strict=True)]
            axes.bar(
                [at - 0.4 + (i + 0.5) * width for at in range(len(cells))],
                heights,
                width,
                label=name,
            )
        for at, (size, r) in enumerate(zip(sizes, cells, strict=True)):
            label = None if at else "read floor"
            axes.hlines(size / r["floor_microseconds"], at - 0.4, at + 0.4, "black", label=label)
        labels = [f"{r['batch']} x {r['length']}, k={r['k']}" for r in cells]
        axes.set_xticks(range(len(cells)), labels, rotation=40, horizontalalignment="right")
        axes.set(title=f"{workload}, {cells[0]['dtype']}: {title}", ylabel="GB/s")
        axes.legend(loc="upper left")
    figure.savefig(path)
