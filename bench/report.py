"""The results as a table, as JSON and as a chart."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from bench.results import TARGETS, Row, Times, median


def _spread(times: Times) -> str:
    if not times:
        return ""
    timed = times[1:] or times
    return f"{median(times):.3g} ({min(timed):.3g} to {max(timed):.3g})"


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.3g}x"


def _target(row: Row) -> str:
    target = TARGETS.get(row.name)
    if target is None:
        return ""
    wanted = [f"{target.speedup:g}x"] if target.speedup else []
    wanted += [f"{target.over_limit:g}x limit"] if target.over_limit else []
    wanted += [f"at most {target.at_most:g}"] if target.at_most else []
    return ", ".join(wanted) + {True: ": met", False: ": missed", None: ""}[target.met(row)]


def table(rows: list[Row]) -> str:
    """In Markdown, so that it can go into the docs as it is."""
    cells = [["Row", "Ours, s", "First", "Peer, s", "Limit, s", "Speedup", "Of limit", "Target"]]
    notes = []
    for row in rows:
        times = [_spread(row.ours), f"{row.ours[0]:.3g}", _spread(row.peer), _spread(row.limit)]
        title = f"{row.name}, in {row.unit}" if row.unit else row.name
        cells.append([title, *times, _ratio(row.speedup()), _ratio(row.over_limit()), _target(row)])
        for peer, peer_times in row.other_peers.items():
            ratio = _ratio(median(peer_times) / median(row.ours))
            notes.append(f"- {row.name}, {peer}: {_spread(peer_times)} s, speedup {ratio}")
        notes += [f"- {row.name}, {name}: {value}" for name, value in row.details.items()]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = [
        "| "
        + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        + " |"
        for line in cells
    ]
    return "\n".join([*lines, "", *notes])


def as_json(rows: list[Row]) -> str:
    def summary(row: Row) -> dict[str, object]:
        runs = dataclasses.asdict(row)
        medians = {
            key: median(runs[key]) if runs[key] else None for key in ("ours", "peer", "limit")
        }
        return {"name": runs.pop("name"), **medians, "details": runs.pop("details"), "runs": runs}

    return json.dumps([summary(row) for row in rows], indent=1)


def draw(rows: list[Row], path: Path) -> None:
    import matplotlib

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tiepoint"})
    from matplotlib.figure import Figure

    # The peers of these are not DCP, or their limits not the hardware's.
    drawn = TARGETS.keys() - {"copy", "average", "stats", "save_four_writers", "save_paced_ranks"}
    drawn -= {"resume_slow_disk", "resume_resized", "goodput"}
    rows = [row for row in rows if row.name in drawn and row.peer and row.limit]
    figure = Figure(figsize=(8, 0.75 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    series = [
        ("peer", "PyTorch DCP", "#c9772b"),
        ("ours", "Tiepoint", "#1f5fa8"),
        ("limit", "Limit", "#9a9a9a"),
    ]
    for place, (key, label, colour) in enumerate(series):
        positions = [index + 0.28 * (place - 1) for index in range(len(rows))]
        seconds = [median(getattr(row, key)) for row in rows]
        bars = axes.barh(positions, seconds, height=0.26, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Seconds (median)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None})
