"""The table and the plot of a benchmark run."""

import re
from itertools import groupby

from benchmarks.harness import ONE_READ, PAPER_D, PAPER_N, hardware

COLOURS = {"ours": "tab:blue", "floor": "tab:gray", "rival": "tab:orange", "other": "tab:olive"}


def floor_of(row, case):
    """The highest floor of its case. A read that took turns with the row replaces the case's own."""
    floors = {other.name: other.seconds for other in case if other.role == "floor"}
    return max((floors | ({ONE_READ: row.read_seconds} if row.read_seconds else {})).values(), default=None)


def gap_of(case):
    """How far the best of our rows is from the floor."""
    return min(
        (row.seconds / floor for row in case if row.role == "ours" and (floor := floor_of(row, case))),
        default=0,
    )


def by_case(rows):
    """Cases for each device, the worst gap first."""
    cases = {}
    for row in rows:
        cases.setdefault((row.device, row.case), []).append(row)
    return sorted(cases.values(), key=lambda case: (case[0].device, -gap_of(case)))


def verdict(row, floor, rival, rows):
    target = row.target
    if target is None:
        return ""
    checks = {}
    if target.floor and floor:
        checks[f"<= {target.floor}x floor"] = row.seconds <= target.floor * floor
    elif target.floor and not target.either:
        checks["the floor, which did not run"] = False
    if target.reads:
        checks[f"<= {target.reads} reads"] = row.seconds <= target.reads * row.read_seconds
    names = [other.name for other in rows if (other.device, other.case) == (row.device, row.case)]
    if target.rival and rival and any(name.startswith(target.against) for name in names):
        checks[f">= {target.rival}x rival"] = row.seconds * target.rival <= rival
    elif target.rival:
        checks[f"{target.against or 'the rival'}, which did not run"] = False
    if target.either and checks:
        checks = {" or ".join(checks): any(checks.values())}
    if target.memory and row.extra_bytes is not None:
        checks[f"<= {target.memory / 2**20:.0f} MiB"] = row.extra_bytes <= target.memory
    if target.seconds:
        checks[f"<= {target.seconds * 1e3:g} ms"] = row.seconds <= target.seconds
    for other in rows if target.relative else ():
        if (other.device, other.case, other.name) == (row.device, target.relative[0], row.name):
            ratio = row.seconds / other.seconds
            checks[f"{ratio:.2f}x <= {target.relative[1]}x base"] = ratio <= target.relative[1]
    missed = [check for check, held in checks.items() if not held]
    return f"MISSED {', '.join(missed)}" if missed else f"met {', '.join(checks)}" if checks else ""


def table_lines(rows):
    for device, cases in groupby(by_case(rows), key=lambda case: case[0].device):
        yield from ("", hardware(device), "")
        yield "| case | what | ms | x read in turns | x floor | x faster than rival | extra MiB | target |"
        yield "|---|---|--:|--:|--:|--:|--:|---|"
        for case in cases:
            rival = min((row.seconds for row in case if row.role == "rival"), default=None)
            for position, row in enumerate(case):
                floor = floor_of(row, case)
                cells = (
                    "" if position else row.case,
                    row.name,
                    f"{row.seconds * 1e3:.4g}" if row.seconds < 10 else f"{row.seconds * 1e3:.0f}",
                    f"{row.seconds / row.read_seconds:.2f}" if row.read_seconds else "",
                    f"{row.seconds / floor:.2f}" if floor else "",
                    f"{rival / row.seconds:.1f}" if rival and row.role == "ours" else "",
                    "" if row.extra_bytes is None else f"{row.extra_bytes / 2**20:.1f}",
                    verdict(row, floor, rival, rows),
                )
                yield f"| {' | '.join(cells)} |"


def draw(rows, path):
    """Time against size if the run has several sizes, and otherwise a bar for each row."""
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    sized = [
        (int(m[1]), int(m[2].replace(",", "")), row)
        for row in rows
        if (m := re.fullmatch(r"(\d+) x ([\d,]+)", row.case))
    ]
    if len({row.case for _, _, row in sized}) > 1:
        figure.set_size_inches(11, 4.5)
        by_d, by_n = figure.subplots(1, 2)
        _draw_lines(by_d, f"d, at n = {PAPER_N}", [(d, row) for n, d, row in sized if n == PAPER_N])
        _draw_lines(by_n, f"n, at d = {PAPER_D:,}", [(n, row) for n, d, row in sized if d == PAPER_D])
    else:
        figure.set_size_inches(10, 1.2 + 0.24 * len(rows))
        _draw_bars(figure.subplots(), [row for case in by_case(rows) for row in case])
    figure.suptitle("; ".join(dict.fromkeys(hardware(row.device) for row in rows)))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _draw_lines(axes, label, points):
    lines = {}
    for size, row in sorted(points, key=lambda point: point[0]):
        name = f"{row.device}: {'distances, ' * (row.role == 'ours')}{row.name.removesuffix(' (scaled)')}"
        lines.setdefault((name, row.role), []).append((size, row.seconds * 1e3))
    for (name, role), line in sorted(lines.items()):
        axes.plot(*zip(*line, strict=True), {"floor": ".:", "rival": "s--"}.get(role, "o-"), label=name)
    axes.set(xscale="log", yscale="log", xlabel=label, ylabel="ms")
    if lines:
        axes.legend(fontsize="small")


def _draw_bars(axes, rows):
    labels = [f"{row.device}, {row.case}: {row.name}" for row in rows]
    times, colours = [row.seconds * 1e3 for row in rows], [COLOURS[row.role] for row in rows]
    axes.bar_label(axes.barh(labels, times, color=colours), fmt="%.4g", padding=2)
    axes.set(xscale="log", xlabel="ms (blue and olive: dimkrum, grey: floor, orange: rival)")
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
