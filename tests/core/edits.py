"""Every small edit to the parts of a model file, as something that rewrites files might make."""

import copy
import json
from functools import partial

import torch

from torchens.core.component import from_json_tensor, json_tensor

_ABSENT = object()
_VALUES = _ABSENT, None, True, -1, 0, 1, 10**9, 2**70, 0.5, "os.system", [], {}
_TEXTS = "<U500000000", "(30000,30000)f8", "O"  # As the dtype of an array.


def _with_last(tensor, value):
    changed = tensor.clone()
    changed.view(-1)[-1] = value
    return changed


def _tensor_edits(tensor):
    yield "another axis", lambda: tensor[None]
    for dtype in (
        torch.float16,
        torch.float32,
        torch.float64,
        torch.int32,
        torch.int64,
        torch.bool,
    ):
        if dtype != tensor.dtype:
            yield str(dtype), partial(tensor.to, dtype)
    for axis, size in enumerate(tensor.shape):
        yield f"twice along {axis}", partial(torch.cat, [tensor, tensor], axis)
        for length in sorted({0, 1, size - 1} & {*range(size)}):
            yield f"{length} along {axis}", partial(tensor.narrow, axis, 0, length)
    if tensor.numel():
        yield "one axis less", lambda: tensor[0] if tensor.dim() else tensor
        yield "reversed", lambda: tensor.flatten().flip(0).view_as(tensor)
        is_byte = tensor.element_size() == 1
        values = (0, 127) if is_byte else (-(10**8), -1, 0, 10**8)
        for value in (*values, *[torch.nan, torch.inf] * tensor.is_floating_point()):
            yield f"last is {value}", partial(_with_last, tensor, value)


def _places(item, path=()):
    """The way to each value in some JSON. Of a long list of plain values, only its ends."""
    yield path, item
    keys = list(item) if isinstance(item, dict) else []
    if isinstance(item, list):
        is_plain = len(item) > 2 and not any(isinstance(part, list | dict) for part in item)
        keys = [0, len(item) - 1] if is_plain else range(len(item))
    for key in keys:
        yield from _places(item[key], (*path, key))


def _replaced(item, path, value):
    holder = whole = copy.deepcopy(item)
    for key in path[:-1]:
        holder = holder[key]
    if value is _ABSENT:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return whole


def _json_edits(item):
    for path, old in _places(item):
        values = [*_VALUES, *_TEXTS * (path[-2:] == ("array", 1))]
        values += [old - 1, old + 1] if type(old) is int else []
        values += [old + old] if isinstance(old, list) else []
        for value in values if path else ():
            shown = "absent" if value is _ABSENT else json.dumps(value)[:20]
            label = f"{list(path)} from {json.dumps(old)[:30]} to {shown}"
            yield label, partial(_replaced, item, path, value)


def edits(header, tensors):
    """Pairs of a label and a function that gives the edited header and tensors."""

    def in_header(edit):
        return header | {"model": edit()}, tensors

    def in_tensor(key, convert, edit):
        return header, tensors | {key: convert(edit()).clone(memory_format=torch.contiguous_format)}

    found = [(label, partial(in_header, edit)) for label, edit in _json_edits(header["model"])]
    for key, tensor in tensors.items():
        is_json = key.endswith("_extra_state")
        own = _json_edits(from_json_tensor(tensor)) if is_json else _tensor_edits(tensor)
        convert = json_tensor if is_json else torch.as_tensor
        found += [
            (f"{key}: {label}", partial(in_tensor, key, convert, edit)) for label, edit in own
        ]
    return found
