"""Rewrites the tables of docs/performance.md, and its plot, from docs/performance.json."""

import json
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from deepselect_cupy._bench import report
from deepselect_cupy._topk.plan import ITEM_SIZES

from .suites import BF16, F8, OPERATION_SUITES, SUITES

DOCS = Path(__file__).resolve().parents[1] / "docs"
FIGURES = DOCS / "performance.json"
_WORST_CELLS = 2  # of each suite
_PEERS = {
    "sglang": "SGLang",
    "deepselect": "DeepSelect",
    "flashinfer": "FlashInfer",
    "torch": "torch",
}
Result = dict[str, Any]


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _name(r: Result) -> str:
    extras = "".join(f", {word}" for word in (r["kind"], r["option"]) if word not in ("", "normal"))
    if r["width"]:
        extras += f", {r['width']} {'heads' if r['dtype'] == F8 else 'dimensions'}"
    if r["live"]:
        extras += f", about {r['live']} live"
    k = f", k={r['k']}" if r["k"] else ""
    return f"{r['dtype']} {r['batch']} x {r['length']}{k}{extras}"


def _time(span: float | None) -> str:
    return "-" if span is None else f"{span:.1f}" if span < 100 else f"{span:.0f}"


def _ratio(r: Result) -> float:
    return float(min(r["peers"].values()) / r["ours"])


def _peer_times(r: Result) -> dict[str, float | None]:
    return {
        label: min(
            (span for peer, span in r["peers"].items() if peer.startswith(name)), default=None
        )
        for name, label in _PEERS.items()
    }


def _worst(suites: dict[str, list[Result]]) -> str:
    rows = []
    for name, results in suites.items():
        for r in sorted(results, key=_ratio)[:_WORST_CELLS]:
            peer, span = min(r["peers"].items(), key=lambda item: item[1])
            label = next((full for short, full in _PEERS.items() if peer.startswith(short)), peer)
            if _ratio(r) < 1:
                times = _time(r["ours"]), f"{label}, {_time(span)}", f"{_ratio(r):.2f}"
                rows.append([f"`{name}`", _name(r), *times])
    return _table(["Suite", "Cell", "Ours", "Fastest peer", "Ratio"], rows)


def _host(results: list[Result]) -> str:
    times = [*(r["ours"] for r in results), results[0]["peers"]["torch"]]
    head = [*(r["option"].capitalize() for r in results), "`torch.topk`"]
    return _table(head, [list(map(_time, times))])


def _by_kind(results: list[Result]) -> str:
    kinds = list(dict.fromkeys(r["kind"] for r in results))
    groups = (results[i : i + len(kinds)] for i in range(0, len(results), len(kinds)))
    rows = (
        [_name(a), _time(a["ours"]), *(f"{r['ours'] / a['ours']:.1f}x" for r in rest)]
        for a, *rest in groups
    )
    return _table(["Cell", *map(str.capitalize, kinds)], rows)


def _options(results: list[Result]) -> str:
    times = {(r["option"], r["batch"]): r["ours"] for r in results if r["dtype"] == BF16}
    options, batches = (dict.fromkeys(each) for each in zip(*times, strict=True))
    rows = ([option or "none", *(_time(times[option, b]) for b in batches)] for option in options)
    return _table(["Option", *(f"{batch} rows" for batch in batches)], rows)


def _summary(suites: dict[str, list[Result]]) -> str:
    def against(results: list[Result], peer: str) -> str:
        if not all(peer in r["peers"] for r in results):
            return "-"
        return f"{statistics.geometric_mean(r['peers'][peer] / r['ours'] for r in results):.2f}"

    rows = []
    for name, results in suites.items():
        ratios = [_ratio(r) for r in results]
        best = [f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"]
        lost = str(sum(ratio < 1 for ratio in ratios))
        named = [against(results, peer) for peer in ("deepselect", "torch")]
        rows.append([f"`{name}`", str(len(results)), lost, *best, *named])
    return _table(
        ["Suite", "Cells", "Lost", "Fastest peer, mean", "Worst cell", "DeepSelect", "torch"], rows
    )


def _for_plot(workload: str, r: Result) -> Result:
    size = r["batch"] * r["length"] * ITEM_SIZES[r["dtype"]]
    return r | {
        "workload": workload,
        "microseconds": r["ours"],
        "gigabytes_per_second": size / r["ours"] / 1e3,
        "clock_microseconds": {},
        "floor_microseconds": r["floor"],
        "rival_microseconds": _peer_times(r),
    }


def main() -> None:
    figures = json.loads(FIGURES.read_text())
    suites: dict[str, list[Result]] = {name: [] for name in SUITES | OPERATION_SUITES}
    for r in figures["cells"]:
        suites.setdefault(r["suite"], []).append(r)
    host = suites.pop("host")
    compared = {name: results for name, results in suites.items() if results[0]["peers"]}
    tables = {
        "summary": _summary(compared),
        "worst": _worst(compared),
        "host": _host(host),
        "options": _options(suites["options"]),
        "misleading": _by_kind(suites["misleading"]),
        "crowded": _by_kind(suites["crowded"]),
        "versions": f"{figures['gpu']}; "
        + ", ".join(map(" ".join, figures["versions"].items()))
        + ".",
    }
    page = DOCS / "performance.md"
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda m: f"{m[1]}\n{tables[m[2]]}\n\n{m[3]}", page.read_text()))
    shown = [("indexer", r) for r in suites["indexer"] if r["k"] == 512 and r["length"] >= 16384]
    shown += [("sampling", r) for r in suites["sampling"]]
    report.plot([_for_plot(*cell) for cell in shown], figures["gpu"], DOCS / "bandwidth.png")


if __name__ == "__main__":
    main()
