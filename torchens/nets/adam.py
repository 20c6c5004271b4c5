"""Adam as one call of torch's fused kernel.

torch's own optimiser gives the same weights. But its first use imports the compiler, which takes
over a second, and around each step it spends as long as a small network's forward pass takes.
"""

from typing import Any

import torch
from torch import Tensor

_MOMENTS = "exp_avg", "exp_avg_sq", "step"


class DirectAdam:
    """As much of an optimiser as `Optimiser` needs, for float32 weights and no scheduler."""

    def __init__(
        self, parameters: list[Tensor], is_decoupled: bool, lr: float, weight_decay: float | None
    ) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": lr}]
        self._decay = 0.01 * is_decoupled if weight_decay is None else weight_decay
        self._kernel: Any = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
        self._state: list[tuple[Tensor, ...]] = [
            (torch.zeros_like(part), torch.zeros_like(part), part.new_zeros(()))
            for part in parameters
        ]

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        pairs = zip(group["params"], self._state, strict=True)
        if used := [(part, part.grad, *own) for part, own in pairs if part.grad is not None]:
            *tensors, steps = map(list, zip(*used, strict=True))
            torch._foreach_add_(steps, 1)
            rates = {"lr": group["lr"], "beta1": 0.9, "beta2": 0.999, "weight_decay": self._decay}
            self._kernel(*tensors, [], steps, **rates, eps=1e-8, amsgrad=False, maximize=False)

    def state_dict(self) -> dict[str, Any]:
        named = (dict(zip(_MOMENTS, own, strict=True)) for own in self._state)
        return {"state": dict(enumerate(named))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        pairs = zip(self.param_groups[0]["params"], saved["state"].values(), strict=True)
        self._state = [tuple(own[name].to(part.device) for name in _MOMENTS) for part, own in pairs]
