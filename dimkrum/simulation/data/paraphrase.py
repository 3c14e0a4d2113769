"""Writing HiddenKiller's paraphrase files with OpenAttack's SCPN (Iyyer et al. 2018)."""

import argparse
import contextlib
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from dimkrum.errors import SetupError
from dimkrum.extras import require
from dimkrum.simulation.data.corpus import Rows
from dimkrum.simulation.data.text import split_words
from dimkrum.storage import replacing

DOWNLOAD_NOTICE = (
    "On first use, OpenAttack downloads about 760 MB from data.thunlp.org: the SCPN model (150 MB), the "
    "Stanford parser (604 MB) and two NLTK models (3 MB). It checks no checksums and unpickles these files, "
    "which can run any code that they hold."
)

_JAVA_ATTEMPTS = 2
_EASY_TEXT = "the film is good ."

Paraphraser = Callable[[str], str]


def check_requirements() -> None:
    """Fail before anything is downloaded."""
    if sys.version_info >= (3, 12):
        raise SetupError(
            "OpenAttack cannot be imported on Python 3.12 or later. Run this command on Python 3.11."
        )
    require("OpenAttack", "paraphrase")
    if not shutil.which("java"):
        raise SetupError(
            "OpenAttack's parser needs Java, and `java` is not on the PATH. Install a Java runtime."
        )


def load_scpn(model_dir: Path, device: torch.device) -> Paraphraser:
    """SCPN with OpenAttack's last template, S(SBAR)(,)(NP)(VP)(.), as in the paper."""
    openattack = require("OpenAttack", "paraphrase")
    model_dir.mkdir(parents=True, exist_ok=True)
    openattack.DataManager.set_path(str(model_dir))
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # the checkpoints hold their arguments
            scpn = openattack.attackers.SCPNAttacker(device=device)
    except OSError as error:
        raise SetupError(
            f"OpenAttack could not get its models: {error}. "
            f"Check the connection, or copy them into {model_dir}."
        ) from error
    return lambda text: scpn.gen_paraphrase(text, [scpn.templates[-1]])[0]


def write_paraphrases(rows: Rows, paraphraser: Paraphraser, path: Path, on_row: Callable[[], None]) -> int:
    """Write a Parquet file of `text`, `label` and `source`, and return the number of its rows.

    A text that SCPN cannot parse, or returns unchanged, is left out: it would carry no trigger. The work
    takes hours, so it is journalled beside `path`, and an interrupted call goes on from there.
    """
    arrow, parquet = require("pyarrow", "experiments"), require("pyarrow.parquet", "experiments")
    journal_path = path.with_suffix(".journal")
    known = dict(_read_journal(journal_path))
    kept = []
    path.parent.mkdir(parents=True, exist_ok=True)
    with journal_path.open("a", encoding="utf-8") as journal:
        for source, label in zip(rows.items, rows.labels.tolist(), strict=True):
            if source not in known:
                known[source] = _paraphrase(source, paraphraser)
                journal.write(f"\n{json.dumps([source, known[source]])}")
                journal.flush()
            if split_words(known[source]) not in ([], split_words(source)):
                kept.append({"text": known[source], "label": label, "source": source})
            on_row()
    if kept:
        with replacing(path) as partial:
            parquet.write_table(arrow.Table.from_pylist(kept), partial, compression="zstd")
    journal_path.unlink()
    if not kept:
        raise SetupError(f"SCPN paraphrased none of the {len(rows.items)} texts. It needs English sentences.")
    return len(kept)


def _paraphrase(text: str, paraphraser: Paraphraser) -> str:
    """Empty if the text is at fault. A broken Java is an error, or every later text would count as failed."""
    for _ in range(_JAVA_ATTEMPTS):
        try:
            return paraphraser(text)
        except (KeyError, IndexError, ValueError):  # a parse with unknown tags, or none at all
            break
        except OSError:  # Java exited with an error, as when a long text exhausts its memory
            _check_java(paraphraser)
    return ""


def _check_java(paraphraser: Paraphraser) -> None:
    try:
        paraphraser(_EASY_TEXT)
    except OSError as error:
        raise SetupError(
            f"The Java parser fails even on a short sentence ({str(error)[:200]}). Mend Java and run the "
            "same command again: it keeps the paraphrases so far."
        ) from error


def _read_journal(path: Path) -> Iterator[tuple[str, str]]:
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # a kill may cut a line short
            source, text = json.loads(line)
            yield source, text
