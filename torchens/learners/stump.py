"""The decision stump of least weighted error."""

from dataclasses import dataclass
from typing import Any

from sklearn.utils import Tags

from torchens.core.estimator import Classifier
from torchens.core.model import CUDA_CELLS
from torchens.data.dataset import Dataset
from torchens.learners.tree_model import TreeModel
from torchens.trees.layout import SUBSET, Trees
from torchens.trees.stump_search import StumpSearch


@dataclass(eq=False, repr=False)
class DecisionStumpClassifier(Classifier, TreeModel):
    """One split, with the least weighted error over all features, thresholds and directions.

    It is exact: every threshold between distinct values is tried, and for a categorical column
    the best subset is found. Ties go to the first feature and the lowest threshold. If no split
    beats predicting one class, the threshold is infinite and every row gets that class.
    """

    _cuda_cells = CUDA_CELLS

    def trainer(self, data: Dataset, seed: int) -> StumpSearch:
        return StumpSearch(data, seed)

    @property
    def feature_(self) -> int:
        """The index of the column that is split."""
        feature = int(self._stump().feature)
        derived = feature - self.n_features_in_
        return feature if derived < 0 else int(self.trees_.source[derived])

    @property
    def threshold_(self) -> float:
        """Rows above it go right. NaN if the column is categorical; see `categories_`."""
        return float(self._stump().threshold) if self.categories_ is None else float("nan")

    @property
    def categories_(self) -> tuple[Any, ...] | None:
        """The categories that go right, or None if the column is ordered."""
        stump, maps = self._stump(), self.trees_.maps
        derived = int(stump.feature) - self.n_features_in_
        categories = self.schema_.columns[self.feature_].categories
        if derived >= 0:
            right = (maps.numbers[maps.starts[derived] :] > stump.threshold).tolist()
            return tuple(level for level, goes in zip(categories, right, strict=False) if goes)
        if int(stump.flags) & SUBSET:
            return tuple(c for bit, c in enumerate(categories) if int(stump.threshold) >> bit & 1)
        return None

    @property
    def direction_(self) -> int:
        """+1 if the right side predicts the later of the two sides' classes, and -1 if not."""
        left, right = self._stump().values.argmax(1).tolist()
        return 1 if right > left or right == left == 0 else -1

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # It can name only two classes.
        return tags

    def _stump(self) -> Trees:
        self._schema()
        return self.trees_.trees
