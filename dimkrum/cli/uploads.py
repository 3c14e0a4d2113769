"""From the files on a command line to clients. Uploaders choose these names, and can add or remove files."""

import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dimkrum.errors import SetupError
from dimkrum.files import FORMATS

_UNMATCHED = "has a name that --id-pattern does not match"
_SHARED = "has the id of another file"  # to keep either would be a guess


class Upload(NamedTuple):
    path: Path
    id: str
    fault: str | None = None  # why its name alone rejects it


def shield_file_names(words: Sequence[str]) -> list[str]:
    """The command's words, with no file that `*` found in this folder left to pass as an option."""
    words = list(words)
    for place, word in enumerate(words):
        if word.startswith("-") and os.path.lexists(word):
            if re.fullmatch(r"--[a-z-]*(=.*)?", word, re.DOTALL):
                raise SetupError(
                    f"{word!r} could be an option or the file of that name: run from another folder"
                )
            words[place] = f"./{word}"
    return words


def find_files(words: Sequence[Path], are_patterns: bool) -> list[Path]:
    if not are_patterns:
        for path in words:
            path.lstat()  # a file that the caller named must exist
        return list(words)
    if not (found := [path for word in words for path in _matches(word)]):
        raise ValueError(f"no file matches {' or '.join(repr(str(word)) for word in words)}")
    return found


def _matches(pattern: Path) -> list[Path]:
    """As a shell would find them, except that a folder which this server cannot list is an error."""
    found = [Path(pattern.anchor)]
    for part in pattern.relative_to(pattern.anchor).parts:
        folders, found = found, []
        for folder in folders:
            with suppress(FileNotFoundError, NotADirectoryError):
                if part == glob.escape(part):
                    (folder / part).lstat()
                    found.append(folder / part)
                else:
                    names = sorted(fnmatch.filter(os.listdir(folder), part))
                    found += [folder / name for name in names if name[0] != "." or part[0] == "."]
    return found


def name_clients(paths: Sequence[Path], ids: Sequence[str], pattern: str | None) -> list[Upload]:
    """An upload for each path. Those with no fault have different ids, unless they are one path."""
    if ids and pattern:
        raise ValueError("give --id or --id-pattern, not both")
    uploads = list(map(Upload, paths, ids)) if ids else [_named(path, pattern) for path in paths]
    claims = defaultdict(set)
    for upload in uploads:
        if upload.fault is None:
            claims[upload.id].add(upload.path)
    contested = {id_: sorted(own) for id_, own in claims.items() if len(own) > 1}
    mistakes = [
        f"{str(first)!r} and {str(second)!r} both have the id {id_!r}: "
        f"leave one out, or tell them apart with --id or --id-pattern"
        for id_, (first, second, *_) in contested.items()
    ]
    mistakes += [f"--id-pattern does not match {str(u.path)!r}" for u in uploads if u.fault == _UNMATCHED][:1]
    # Counted by id, since one uploader may have many files. If most ids are sound, so are the options.
    if mistakes and (ids or len(mistakes) >= len(claims) - len(contested)):
        raise ValueError(mistakes[0])
    return [
        upload._replace(fault=upload.fault or _SHARED) if upload.id in contested else upload
        for upload in uploads
    ]


def _named(path: Path, pattern: str | None) -> Upload:
    is_folder = os.path.isdir(path)
    name = Path(os.path.abspath(path)).name if is_folder else path.stem
    if not is_folder and path.suffix.lower() not in FORMATS:  # site3.json must not cost site3.pt its id
        return Upload(path, name, f"does not end in one of {', '.join(FORMATS)}")
    if pattern is None:
        return Upload(path, name)
    try:
        match = re.search(pattern, path.as_posix())
    except re.error as error:
        raise ValueError(f"--id-pattern is not a regular expression: {error}") from None
    return Upload(path, match[match.lastindex or 0]) if match else Upload(path, name, _UNMATCHED)
