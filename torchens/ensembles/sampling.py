"""Bootstrap samples as counts of rows. Each is a function of its key, so none need be stored."""

from torch import Tensor

from torchens.trees.engines import engine_for
from torchens.trees.quantise import whole_weights
from torchens.trees.rules import draw

_ROW_STREAM = -2  # The key's other streams belong to the member.


class Bootstrap:
    """Draws rows with replacement, each with a chance in proportion to its weight."""

    def __init__(self, n_rows: int, n_draws: int, weights: Tensor | None) -> None:
        self.n_rows, self.n_draws = n_rows, n_draws
        is_even = weights is None or bool((weights == weights[0]).all())
        self.odds = None if weights is None or is_even else whole_weights(weights, 30).cumsum(0)

    def __call__(self, keys: Tensor) -> Tensor:
        """How often each row is drawn, as (keys, rows) int32."""
        engine = engine_for(keys.device)
        return engine.bootstrap(draw(keys, _ROW_STREAM), self.n_draws, self.n_rows, self.odds)
