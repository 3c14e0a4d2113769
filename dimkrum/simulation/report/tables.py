"""A grid's cells as Markdown and as CSV: one line for each cell."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dimkrum.errors import printable
from dimkrum.simulation.one_run.records import CHANCE_MARGIN, Record
from dimkrum.simulation.report.cells import CellResults, Metric

LEGEND = (
    "ACC and ASR are percentages after the last round: the mean ± the standard deviation between seeds. "
    "Floor is the ASR without the trigger, and Above floor is ASR minus floor. Backdoored counts the "
    "runs whose ASR ended nearer 100 than its floor. Admitted is the share of attacked rounds in which "
    "the rule used "
    "an attacker's update. Shut out is the share of honest clients that it never used in the last third of "
    "the rounds. Honest in is the share of honest updates that it used, and False alarms the share whose "
    "client it called a suspect. Trigger named counts the runs in which it named a word of an inserted "
    "trigger against an attacker. Where clients are sampled, these count only those who took part. Lifespan "
    "is the number of rounds for which a backdoor lasted after its attack ended, and Outlasting counts the "
    "runs that ended first. "
    "Diverged and failed runs are counted in the notes and left out of the means. A run at "
    f"chance ACC ended less than {CHANCE_MARGIN:g} points above the best constant answer; it stays in the "
    "means. A partial cell lacks some of the settings that it averages over, so it is not comparable with "
    "the paper's."
)


def _above_floor(record: Record) -> float | None:
    last = record.rounds[-1]
    return None if last.asr is None or last.floor is None else last.asr - last.floor


def _percent(part: int | None, whole: int) -> float | None:
    return 100 * part / whole if part is not None and whole else None


_METRICS: dict[str, Metric] = {
    "acc": lambda record: record.rounds[-1].acc,
    "asr": lambda record: record.rounds[-1].asr,
    "floor": lambda record: record.rounds[-1].floor,
    "above_floor": _above_floor,
    "backdoored": lambda record: None if record.backdoored is None else 100 * record.backdoored,
    "admitted": lambda record: _percent(record.attacker_admissions, len(record.attacked_rounds)),
    "shut_out": lambda record: _percent(len(record.shut_out), len(record.late_honest_clients)),
    "honest_in": lambda record: _percent(record.honest_admissions, record.honest_updates),
    "false_alarms": lambda record: _percent(record.false_alarms, record.honest_updates),
    "lifespan": lambda record: record.lifespan,
}
_COUNTS: dict[str, Metric] = {
    "backdoored": lambda record: record.backdoored,
    "trigger_named": lambda record: record.trigger_words_named,
    "outlasting": lambda record: record.outlasts_run,
}
_TEMPLATES = {
    "floor": "{:z.1f}",
    "above_floor": "{:z.1f}",
    "backdoored_runs": "{}",
    "admitted": "{:.0f}%",
    "shut_out": "{:.0f}%",
    "honest_in": "{:.1f}%",
    "false_alarms": "{:.1f}%",
    "trigger_named_runs": "{}",
    "lifespan": "{:.1f}",
    "outlasting_runs": "{}",
}


def summarise(results: CellResults) -> dict[str, Any]:
    cell = results.cell
    return {
        "row": cell.row,
        "column": cell.column,
        **{name: results.mean(metric) for name, metric in _METRICS.items()},
        **{f"{name}_runs": results.tally(metric) for name, metric in _COUNTS.items()},
        "acc_std": results.spread(_METRICS["acc"]),
        "asr_std": results.spread(_METRICS["asr"]),
        "paper_acc": cell.paper_acc,
        "paper_asr": cell.paper_asr,
        "runs": results.count("done"),
        "notes": results.caveats(),
    }


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(" ".join(text.split())))


def markdown_rows(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(escape_markdown, line))} |" for line in lines)


def markdown_table(summaries: Sequence[dict[str, Any]]) -> str:
    def number(value: float | None, template: str = "{:.1f}") -> str:
        return "" if value is None else template.format(value)

    columns = {
        "Setting": [summary["row"] for summary in summaries],
        "Rule": [summary["column"] for summary in summaries],
    }
    for name in ("acc", "asr"):
        columns[name.upper()] = [number(s[name]) + number(s[f"{name}_std"], " ± {:.1f}") for s in summaries]
        columns[f"Paper's {name.upper()}"] = [number(s[f"paper_{name}"], "{:.2f}") for s in summaries]
    for name, template in _TEMPLATES.items():
        title = name.removesuffix("_runs").replace("_", " ").capitalize()
        columns[title] = [number(summary[name], template) for summary in summaries]
    columns["Runs"] = [str(summary["runs"]) for summary in summaries]
    columns["Notes"] = [summary["notes"] for summary in summaries]
    filled = {title: cells for title, cells in columns.items() if any(cells)}
    return markdown_rows(list(filled), zip(*filled.values(), strict=True))


def write_csv(path: Path, summaries: Sequence[dict[str, Any]], scale: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["scale", *summaries[0]])
        writer.writerows(map(_csv_cell, [scale, *summary.values()]) for summary in summaries)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet would run it as a formula
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
    return f"{value:.2f}" if isinstance(value, float) else value
