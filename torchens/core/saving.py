"""A model as one safetensors file: its state dict, under a JSON header. Nothing is pickled."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

import torchens
from torchens.core import settings
from torchens.core.description import describe, rebuild
from torchens.core.files import atomic_path

FORMAT_VERSION = 1
_HEADER = "torchens"


def save(model: torch.nn.Module, path: str | os.PathLike[str]) -> None:
    header = {"format_version": FORMAT_VERSION, "written_by": torchens.__version__}
    text = json.dumps({**header, "model": describe(model)}, allow_nan=False)
    tensors = {name: _whole(tensor) for name, tensor in model.state_dict().items()}
    with atomic_path(path) as temporary:
        try:
            save_file(tensors, temporary, {_HEADER: text})
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Any:
    """Read a model that `save` wrote, onto `device`. No code from the file is run."""
    is_auto, path = device == "auto", Path(path).expanduser()
    target = settings.device(
        ("cuda" if torch.cuda.is_available() else "cpu") if is_auto else device
    )
    path.open("rb").close()  # The system's own error for a missing or unreadable file.
    try:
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
            model = rebuild(header["model"])
            model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
            model.check_loaded()
    except SafetensorError as error:
        raise ValueError(f"Cannot load {path}: it is not a model file, or is cut short.") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}.") from error
    except (AttributeError, LookupError, OverflowError, RuntimeError, TypeError) as error:
        raise ValueError(f"Cannot load {path}: it is damaged ({error!r}).") from error
    return model.to(target).eval()


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors takes no views, and a member of an ensemble is made of them."""
    is_view = tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.is_contiguous()
    return tensor.clone(memory_format=torch.contiguous_format) if is_view else tensor
