"""The `torchens` command, and the reading of table files."""

from torchens.cli.app import main

__all__ = ["main"]
