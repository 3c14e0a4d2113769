"""ASR curves, Figure 1's indicators, who was admitted in each round, and the evidence against each client."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dimkrum.errors import printable
from dimkrum.extras import require
from dimkrum.simulation.one_run.records import Record
from dimkrum.simulation.report.cells import CellResults

_PANEL_INCHES = (4.2, 3.2)
_MARKERS = "osv^Dx+*P"
_INDICATORS = {"dis_sum_ratio": "Dis-Sum of the attacker / the median's", "relative_strength": "|Δ| / σ"}  # noqa: RUF001
_HONEST_IN, _ATTACKER_IN, _ATTACKER_OUT = (110, 155, 200), (190, 30, 30), (253, 222, 190)
_HONEST_OUT, _ABSENT = (255, 255, 255), (215, 215, 215)
_ADMISSION_LEGEND = {
    "Honest, admitted": _HONEST_IN,
    "Honest, left out": _HONEST_OUT,
    "Attacker, admitted": _ATTACKER_IN,
    "Attacker, left out": _ATTACKER_OUT,
}


@contextmanager
def _panels(
    path: Path, title: str, count: int, columns: int, inches: tuple[float, float]
) -> Iterator[list[Any]]:
    """Give `count` axes, and then save them with one legend below."""
    matplotlib = require("matplotlib", "experiments")
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):  # labels are users' text
        rows = math.ceil(count / columns)
        size = (max(7.0, inches[0] * columns), inches[1] * rows + 0.9)
        figure = require("matplotlib.figure", "experiments").Figure(size, layout="constrained")
        axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
        yield axes
        handles = {label: h for a in axes for h, label in zip(*a.get_legend_handles_labels(), strict=True)}
        if handles:
            figure.legend(
                handles.values(),
                handles,
                loc="outside lower center",
                ncols=max(1, min(5, int(size[0] * 13 / (8 + max(map(len, handles)))))),
                frameon=False,
            )
        # Matplotlib's own wrapping would read dollar signs as mathematics, whatever the setting.
        figure.suptitle("\n".join(textwrap.fill(line, int(size[0] * 11)) for line in title.splitlines()))
        figure.savefig(path, dpi=110, metadata={"Software": None})


def _note_caveats(axes: Any, caveats: Sequence[tuple[str, str]]) -> None:
    """Say under a panel which of its labelled lines have each caveat, such as being partial."""
    lines: dict[str, list[str]] = {}
    for label, caveat in caveats:
        if caveat:
            lines.setdefault(caveat, []).append(label)
    notes = [
        f"{'All' if len(names) == len(caveats) else ', '.join(names)}: {c}" for c, names in lines.items()
    ]
    axes.set_xlabel("\n".join([axes.get_xlabel(), *(textwrap.fill(note, 55) for note in notes)]))


def _asr_by_round(record: Record) -> list[float | None] | None:
    return None if record.rounds[0].asr is None else [result.asr for result in record.rounds]


def draw_curves(path: Path, title: str, cells: Sequence[CellResults], columns: Sequence[str]) -> None:
    """A panel for each row of the grid, with a line for each column, styled by its place in `columns`."""
    rows = list(dict.fromkeys(results.cell.row for results in cells))
    with _panels(path, title, len(rows), 2 if len(rows) == 4 else min(3, len(rows)), _PANEL_INCHES) as panels:
        for row, axes in zip(rows, panels, strict=True):
            lines = [results for results in cells if results.cell.row == row]
            for results in lines:
                if (curve := results.mean(_asr_by_round)) is not None:
                    style = columns.index(results.cell.column)
                    look = {"color": f"C{style}", "marker": _MARKERS[style % len(_MARKERS)], "markersize": 3}
                    axes.plot(
                        range(1, len(curve) + 1), curve, label=results.cell.column, linewidth=1.2, **look
                    )
            axes.set(title=row, xlabel="Round", ylabel="ASR (%)", ylim=(-2, 102))
            axes.locator_params(axis="x", integer=True)
            axes.grid(alpha=0.3)
            _note_caveats(axes, [(results.cell.column, results.caveats()) for results in lines])


def indicator_means(results: CellResults, name: str, rounds: slice = slice(None)) -> Any:
    """One of Figure 1's indicators for each fraction: the median of `rounds`, averaged over runs."""

    def of_run(record: Record) -> Any:
        if record.config["measure"] != "indicators":
            return None
        values = np.array([result.measured[name] for result in record.rounds[rounds]], float)
        return np.median(np.where(np.isnan(values), np.inf, values), axis=0)

    return results.mean(of_run)


def draw_indicators(path: Path, title: str, cells: Sequence[CellResults]) -> None:
    with _panels(path, title, len(_INDICATORS), len(_INDICATORS), _PANEL_INCHES) as panels:
        for (name, meaning), axes in zip(_INDICATORS.items(), panels, strict=True):
            caveats = [(results.cell.label, results.caveats()) for results in cells]
            for number, results in enumerate(cells):
                asr = results.mean(lambda record: record.rounds[-1].asr)
                subject = results.cell.label + ("" if asr is None else f" (ASR {asr:.0f})")
                for span, rounds, line in (("median round", slice(None), "o-"), ("round 1", slice(1), ".:")):
                    if (values := indicator_means(results, name, rounds)) is not None:
                        label = f"{subject}, {span}"
                        fractions = indicator_means(results, "fractions")
                        axes.plot(fractions, values, f"C{number % 10}{line}", label=label)
                        if hidden := ", ".join(f"{fraction:g}" for fraction in fractions[np.isinf(values)]):
                            caveats.append((label, f"infinite at {hidden}"))
            axes.axhline(1, color="grey", linewidth=0.8)
            axes.set(title=meaning, xlabel="Fraction of the dimensions", xscale="log", yscale="log")
            axes.set_ylim(top=max(10, axes.get_ylim()[1]))  # so that it has two labelled ticks
            for axis in (axes.xaxis, axes.yaxis):  # the default labels need the math text that is off
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
            axes.grid(alpha=0.3)
            _note_caveats(axes, caveats)


def draw_admissions(path: Path, title: str, runs: Sequence[tuple[str, Record]]) -> None:
    """A panel for each titled run: a square for each client that was admitted in each round."""
    with _panels(path, title, len(runs), min(4, len(runs)), (3.0, 1.7)) as panels:
        for (name, record), axes in zip(runs, panels, strict=True):
            clients, rounds = record.config["clients"], len(record.rounds)
            colours = np.full((clients, rounds, 3), _ABSENT, np.uint8)
            for number, result in enumerate(record.rounds):
                present = list(record.clients_in(result))
                colours[present, number] = _HONEST_OUT
                colours[[c for c in present if c in record.attackers], number] = _ATTACKER_OUT
                for client in result.admitted:
                    colours[client, number] = _ATTACKER_IN if client in record.attackers else _HONEST_IN
            axes.imshow(
                colours, aspect="auto", extent=(0.5, rounds + 0.5, clients - 0.5, -0.5), interpolation="none"
            )
            axes.set_title(name, fontsize=8)
            axes.locator_params(integer=True)
            if axes.get_subplotspec().is_first_col():
                axes.set_ylabel("Client")
        for axes in panels[-4:]:
            axes.set_xlabel("Round")
        is_sampled = any(record.rounds[0].sampled for _, record in runs)
        for label, colour in (_ADMISSION_LEGEND | ({"Not sampled": _ABSENT} if is_sampled else {})).items():
            panels[0].plot([], [], "s", color=np.divide(colour, 255), markeredgecolor="grey", label=label)


def draw_evidence(path: Path, title: str, runs: Sequence[tuple[str, Record]]) -> None:
    """A panel for each titled run: a line for each client's score, with a dot where it was a suspect."""
    with _panels(path, title, len(runs), min(4, len(runs)), (3.0, 2.3)) as panels:
        for (name, record), axes in zip(runs, panels, strict=True):
            clients, numbers = record.config["clients"], np.arange(1, len(record.rounds) + 1)
            scores = np.full((len(numbers), clients), np.nan)
            for own, result in zip(scores, record.rounds, strict=True):
                own[list(record.clients_in(result))] = np.array(result.scores, float)
            marker = "." if record.rounds[0].sampled else ""  # a round between two absences has no line
            for client in sorted(range(clients), key=record.attackers.__contains__):  # attackers on top
                who = "Attacker" if client in record.attackers else "Honest"
                colour = np.divide(_ATTACKER_IN if client in record.attackers else _HONEST_IN, 255)
                axes.plot(
                    numbers,
                    scores[:, client],
                    color=colour,
                    linewidth=1,
                    marker=marker,
                    markersize=2,
                    label=who,
                )
                alarms = np.array([client in (result.suspects or ()) for result in record.rounds])
                if alarms.any():
                    look = {"color": colour, "markersize": 3, "label": f"{who}, a suspect"}
                    axes.plot(numbers[alarms], scores[alarms, client], "o", **look)
            words = record.trigger_words_named
            note = "\n" + textwrap.shorten(f"named: {' '.join(words)}", 45) if words else ""
            axes.set_title(printable(name + note), fontsize=8)
            axes.locator_params(axis="x", integer=True)
            axes.grid(alpha=0.3)
            if axes.get_subplotspec().is_first_col():
                axes.set_ylabel("The rule's score")
        for axes in panels[-4:]:
            axes.set_xlabel("Round")
