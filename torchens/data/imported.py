"""Recognising another library's objects without paying to import it."""

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """Nothing can be of a class whose module was never imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
