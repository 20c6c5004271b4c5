"""A model as one safetensors file: its state dict, under a JSON header. Nothing is pickled."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

import torchens
from torchens.core import settings
from torchens.core.checksum import checksum
from torchens.core.description import describe, rebuild
from torchens.core.files import atomic_path
from torchens.core.offers import supplying
from torchens.data.table import CPU

FORMAT_VERSION = 1
_HEADER = "torchens"
_TRIED_ROWS = 7  # A wrong shape is unlikely to broadcast against these.
_SIGNS_OF_DAMAGE = (
    *(ArithmeticError, AssertionError, AttributeError),
    *(LookupError, RuntimeError, TypeError),
)


def save(model: torch.nn.Module, path: str | os.PathLike[str]) -> None:
    header = {"format_version": FORMAT_VERSION, "written_by": torchens.__version__}
    header["model"], seen = describe(model), set[int]()
    tensors = {name: _whole(tensor, seen) for name, tensor in model.state_dict().items()}
    with atomic_path(path) as temporary:
        try:
            write(temporary, header, tensors)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def load(
    path: str | os.PathLike[str], device: str | torch.device = "cpu", modules: Any = None
) -> Any:
    """Read a model that `save` wrote, onto `device`. No code from the file is run.

    `modules` supplies the code of your own networks: a module or its factory, or a list or dict of
    them and of any `transform` functions. Each is copied for the members that it fits.
    """
    is_auto, path = device == "auto", Path(path).expanduser()
    target = settings.device(
        ("cuda" if torch.cuda.is_available() else "cpu") if is_auto else device
    )
    path.open("rb").close()  # The system's own error for a missing or unreadable file.
    try:
        header, tensors = read(path)
        with supplying(modules):
            model = rebuild(header["model"])
            model.load_state_dict(tensors)
            model.check_loaded()
        model.to(CPU).eval()
        if modules is None:  # The user's own code may take only some rows.
            _try_out(model)
    except SafetensorError as error:
        raise ValueError(f"Cannot load {path}: it is not a model file, or is cut short.") from error
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"Cannot load {path}: its description is damaged.") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}.") from error
    except _SIGNS_OF_DAMAGE as error:
        raise ValueError(f"Cannot load {path}: it is damaged ({error!r}).") from error
    return model.to(target)


def write(path: Path, header: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    text = json.dumps(header | {"crc32": _checksum(header, tensors)}, allow_nan=False)
    save_file(tensors, path, {_HEADER: text})


def read(path: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """What `write` was given. Nothing is built from a file until its checksum has matched."""
    with safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get(_HEADER)
        if text is None:
            raise ValueError("it is a safetensors file, but torchens did not write it")
        header = json.loads(text)
        if header["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {header['format_version']!r}, and this torchens reads "
                f"version {FORMAT_VERSION}; upgrade torchens"
            )
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if header.pop("crc32", None) != _checksum(header, tensors):
        raise ValueError("it is damaged, as its contents do not match its checksum")
    return header, tensors


def _try_out(model: Any) -> None:
    """With every index known to be in range, torch itself finds shapes that do not fit together."""
    if not model.n_features_in_:
        return
    x = torch.zeros(_TRIED_ROWS, model.n_features_in_, dtype=torch.float64, device=CPU)
    x[1] = torch.nan
    try:
        with torch.no_grad(), torchens.use_engine("tensor"):  # It has nothing to compile.
            outputs = model(x)
    except (ValueError, *_SIGNS_OF_DAMAGE) as error:
        raise ValueError("it is damaged, as its parts do not fit together") from error
    if hasattr(model, "predict_proba") and outputs.shape != (_TRIED_ROWS, len(model.classes_)):
        raise ValueError("it is damaged, as its outputs do not match its classes")


def _checksum(header: dict[str, Any], tensors: Mapping[str, torch.Tensor]) -> int:
    """For a changed setting, threshold or weight, which no other check could tell."""
    layout = [(name, str(tensors[name].dtype), tensors[name].shape) for name in sorted(tensors)]
    return checksum((tensors[name] for name, *_ in layout), json.dumps([header, layout]))


def _whole(tensor: torch.Tensor, seen: set[int]) -> torch.Tensor:
    """safetensors takes neither views, of which a member is made, nor tied weights."""
    is_view = tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.is_contiguous()
    is_shared = tensor.data_ptr() in seen
    seen.add(tensor.data_ptr())
    return tensor.clone(memory_format=torch.contiguous_format) if is_view or is_shared else tensor
