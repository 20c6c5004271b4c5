"""The flat arrays that the engines read and write.

Each record holds tensors. The numba engine fills the same records with NumPy views of them.
"""

from typing import NamedTuple

from torch import Tensor

GAP_BIN = 255
MAX_SUBSET_LEVELS = 53  # A set of categories is a bit mask that a float64 holds exactly.

GAPS_RIGHT, SUBSET = 1, 2  # The bits of Trees.flags.


class Trees(NamedTuple):
    """Any number of trees. Only splits are nodes; a leaf is a negative link in its parent.

    A row goes right if its value is above the threshold, or, at a SUBSET node, if the threshold
    has the bit of its category set. Links count from the start of their own tree. Leaf ~k is
    purely class k if k < n_classes, and otherwise has row k - n_classes of the tree's values.
    """

    node_starts: Tensor  # (trees + 1,) int64; the first node of a tree is its root
    value_starts: Tensor  # (trees + 1,) int64
    feature: Tensor  # (nodes,) int32
    threshold: Tensor  # (nodes,) float64
    flags: Tensor  # (nodes,) uint8
    links: Tensor  # (nodes, 2) int32: left and right, always to a later node or a leaf
    gain: Tensor  # (nodes,) float32: its share of the fall in impurity over its tree
    values: Tensor  # (values, outputs) float64
    n_classes: int  # 0 for regression
    has_subsets: bool  # Whether any node may be a SUBSET; walks are quicker if none is.
    depth: int  # No path has more splits than this.

    @property
    def n_trees(self) -> int:
        return self.node_starts.shape[0] - 1

    def count_leaves(self) -> Tensor:
        """For each tree. One that never split has one node, which sends every row left."""
        roots = self.node_starts[:-1]
        never_split = (self.threshold[roots] == float("inf")) & (self.flags[roots] == 0)
        return self.node_starts.diff() + ~never_split


class Bins(NamedTuple):
    """A table as one byte a cell. A subset column's bin is its category."""

    by_row: Tensor  # (rows, features) uint8; small nodes read this, a cache line for each row
    by_column: Tensor  # (features, rows) uint8; large nodes read this
    n_bins: Tensor  # (features,) int64, not counting GAP_BIN
    is_subset: Tensor  # (features,) bool


class SplitRule(NamedTuple):
    criterion: int
    n_classes: int  # 0 for regression
    max_features: int  # Features that are constant in a node do not count.
    min_samples_split: int
    min_samples_leaf: int


class Growth(NamedTuple):
    """A batch of trees being grown. A node is a run of samples, which splitting reorders.

    A tree has fewer splits than samples, so its nodes are stored from its first sample's index.
    """

    bins: Bins
    rule: SplitRule
    labels: Tensor  # (rows,) int32; empty for regression
    targets: Tensor  # (rows, outputs) float64; empty for classification
    feature_orders: Tensor  # (orders, features) int32: shuffles, of which a node reads one
    samples: Tensor  # (samples, 2) int32: row and weight; a tree's weights sum to below 2**31
    tree_starts: Tensor  # (trees + 1,) int64
    n_nodes: Tensor  # (trees,) int64
    tests: Tensor  # (samples, 4) int64: each node's FEATURE, LOW, HIGH and GAPS_GO_RIGHT
    gains: Tensor  # (samples,) float64: each node's fall in weighted impurity
    links: Tensor  # (2 * samples,) int32: as in Trees, but a mixed leaf is ~(n_classes + START)
    leaf_stops: Tensor  # (samples,) int32: STOP of the mixed leaf that starts here


# Columns of a frontier, (open nodes, 5) int64. LINK is the cell of Growth.links that leads here.
START, STOP, TREE, LINK, KEY = range(5)

# Columns of its splits, (open nodes, 6) int64. LOW and HIGH are the bins on either side of an
# ordered split; a subset split has its mask in LOW. The right child's samples begin at MIDDLE.
# GAIN holds a float64's bits. A leaf has FEATURE -1, and LOW is its class if it is pure, or -1.
FEATURE, LOW, HIGH, GAPS_GO_RIGHT, MIDDLE, GAIN = range(6)


class SortedRows(NamedTuple):
    """For some ordered columns, the rows in order of value, for exact stumps.

    An entry is twice a row, plus 1 if it is the last with its value. Row `n_rows` stands for all
    the rows that a column does not list, which share its most common value.
    """

    entries: Tensor  # (entries,) int32
    spans: Tensor  # (columns, 4) int64: first entry, that stand-in or -1, first gap, end
    longest: int  # The most entries in any column.


class Cuts(NamedTuple):
    """The best cut of one sorted column for each of a batch of weight vectors."""

    column: Tensor  # (batch,) int64
    neighbours: Tensor  # (batch, 2) int64: entries on either side; the right one may be -1
    gaps_right: Tensor  # (batch,) bool
    sides: Tensor  # (batch, 3, classes) int64: class weights on the left, the right and in gaps
