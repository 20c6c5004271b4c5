"""Torch modes that show, without a GPU, how code would behave on one."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CARD = torch.device("cuda", 0)

_WAITS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_SIZED_BY_VALUES = {"nonzero", "unique", "unique_consecutive", "bincount", "repeat_interleave"}


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


class RejectMeta(TorchDispatchMode):
    """With meta as the default device, this finds each tensor that was made without `device=`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if any(tensor.is_meta for tensor in tensors_in(args, kwargs, result)):
            raise RuntimeError(f"{func} met a tensor on the default device")
        return result


class LargestTensor(TorchDispatchMode):
    """The most cells in any storage that an operation allocated."""

    cells = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args, kwargs)}
        for tensor in tensors_in(result):
            if tensor.untyped_storage().data_ptr() not in given:
                self.cells = max(self.cells, tensor.numel())
        return result


class _OnCard(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class PretendCard(TorchFunctionMode):
    """Runs "cuda" tensors on the CPU, but refuses what CUDA refuses. Counts calls and waits.

    Unlike fake tensors these have values, so a whole fit can run.
    """

    calls = waits = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs, tensors = func.__name__, dict(kwargs or {}), tensors_in(args, kwargs)
        on_card = any(isinstance(tensor, _OnCard) for tensor in tensors)
        if on_card and func == Tensor.device.__get__:
            return CARD
        if on_card:
            self._check(name, args, kwargs, tensors)

        device = "cpu" if name == "cpu" else kwargs.get("device")
        if name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            args, kwargs = (args[0], dtype or args[0].dtype), {}
        elif "device" in kwargs:
            kwargs["device"] = "cpu"
        if device is not None:
            on_card = torch.device(device).type == "cuda"
        kind = _OnCard if on_card else Tensor
        result = func(*args, **kwargs)
        if not tensors_in(result):
            return result
        return tree_map_only(
            Tensor, lambda t: t if type(t) is kind else t.as_subclass(kind), result
        )

    def _check(self, name, args, kwargs, tensors):
        is_indexing = name in ("__getitem__", "__setitem__")
        indices = tensors_in(args[1]) if is_indexing else []
        self.calls += name != "__get__"
        self.waits += (
            name in _WAITS
            or (name in _SIZED_BY_VALUES and "output_size" not in kwargs)
            or any(index.dtype == torch.bool or index.dim() == 0 for index in indices)
        )
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise RuntimeError("NumPy cannot read a tensor on the card")
        operands = tensors_in(args[0], args[2:]) if is_indexing else tensors  # Indices may be host.
        if any(not isinstance(tensor, _OnCard) and tensor.dim() > 0 for tensor in operands):
            raise RuntimeError(f"{name} mixes tensors on the host and on the card")
