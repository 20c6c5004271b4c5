"""Keeping a command's output away from its inputs."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from tempfile import TemporaryFile


def check_writable(path: Path, *inputs: Path) -> None:
    """Refuse a bad output path now, rather than when the work is done."""
    target = path.expanduser().resolve()  # As the writer will.
    if target.exists():
        if _is_among(target.stat(), inputs):
            raise ValueError(f"{path} is an input of this command. Choose another --out.")
        if not target.is_file() or not os.access(target, os.W_OK):
            raise ValueError(f"Cannot write {path}: it is not an ordinary, writable file.")
    try:
        TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}.") from error


def check_standard_output(*inputs: Path) -> None:
    """Refuse to print into an input, as `>> table.csv` would."""
    try:
        status = os.fstat(sys.stdout.fileno())
    except (OSError, ValueError):  # It is not a file of the system's.
        return
    if S_ISREG(status.st_mode) and _is_among(status, inputs):
        raise ValueError("The output is redirected to an input of this command. Choose another.")


def check_log_dir(log_dir: Path, out: Path) -> None:
    folder = log_dir.expanduser().resolve()
    if folder.is_relative_to(out.expanduser().resolve()):
        raise ValueError(f"{out} cannot be both the model's file and a folder of logs.")
    if not next(own for own in (folder, *folder.parents) if own.exists()).is_dir():
        raise ValueError(f"Cannot write logs in {log_dir}: a file is in the way of the folder.")


def _is_among(status: os.stat_result, inputs: tuple[Path, ...]) -> bool:
    for file in (file for own in inputs for file in _files(own.expanduser())):
        with suppress(OSError):
            if os.path.samestat(status, file.stat()):
                return True
    return False


def _files(source: Path) -> Iterator[Path]:
    if not source.is_dir():
        return iter([source, source.resolve()])
    from torchens.data.parquet import SUFFIXES

    return (file for file in source.rglob("*") if file.suffix.lower() in SUFFIXES)
