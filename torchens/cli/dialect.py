"""What a user may have to say about a text file, because the file itself cannot."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None
