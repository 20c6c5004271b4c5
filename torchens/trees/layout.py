"""The flat arrays that the engines read and write.

Each record holds tensors. The numba engine fills the same records with NumPy views of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

GAP_BIN = 255
CAPPING_ROUNDS = 8  # How often the weights of common values are capped before bins are cut.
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
    gain: Tensor  # (nodes,) float32: its fall in impurity or loss, on a scale of the model's own
    values: Tensor  # (values, outputs) float64
    leaf_weights: Tensor  # (nodes + trees,) float32: training weight at each negative link
    n_classes: int  # 0 for regression
    n_groups: int  # Tree t gives the outputs of group t % n_groups; the groups lie side by side.
    has_subsets: bool  # Whether any node may be a SUBSET; walks are quicker if none is.
    depth: int  # No path has more splits than this.

    @property
    def n_trees(self) -> int:
        return self.node_starts.shape[0] - 1

    @property
    def n_members(self) -> int:
        """A member is one tree of each group."""
        return self.n_trees // self.n_groups

    def to(self, device: torch.device) -> "Trees":
        if self.values.device == device:
            return self
        return Trees._make(own.to(device) if isinstance(own, Tensor) else own for own in self)

    def count_leaves(self) -> Tensor:
        """For each tree. One that never split has one node, which sends every row left."""
        roots = self.node_starts[:-1]
        never_split = (self.threshold[roots] == float("inf")) & (self.flags[roots] == 0)
        return self.node_starts.diff() + ~never_split


class Swaps(NamedTuple):
    """Rows that trees score again and again, each time with one group of features from a donor.

    An error is whole: 1 for a wrong class, or each output's squared miss after `scale`, cut down.
    """

    rows: Tensor  # (samples,) int64, tree after tree
    donors: Tensor  # (samples,) int64
    starts: Tensor  # (trees + 1,) int64
    groups: Tensor  # (features,) int64
    labels: Tensor  # (rows,) int64; empty for regression
    targets: Tensor  # (rows, outputs) float64; (rows, 0) for classification
    scale: float  # A power of two.


class Stages(NamedTuple):
    """Rows on which a sum of trees is scored after each member. One output's sign is a class."""

    labels: Tensor  # (rows,) int64; empty for regression
    targets: Tensor  # (outputs, rows) float64; empty for classification
    weights: Tensor  # (rows,) float64
    divisors: Tensor  # (members,) float64: what turns each sum into a prediction
    scales: Tensor  # (outputs,) float64: of the errors
    misses: Tensor  # (members, outputs or 1) float64: weighted squared errors, or wrong classes


class Game(NamedTuple):
    """A weighted sum of trees, to be shared out among players, each of whom holds some features."""

    weights: Tensor  # (members,) float64
    players: Tensor  # (features,) int64
    n_players: int
    width: int  # Only this many of each tree's outputs are shared out.


class Columns(NamedTuple):
    """A sparse column lists its stored cells and one zero, in row `n_rows`, for all the others."""

    values: Tensor  # (entries,) float32 or float64
    starts: Tensor  # (columns + 1,) int64
    rows: Tensor | None  # (entries,) int64; None where nothing needs them
    is_sparse: bool = False

    def owners(self) -> Tensor:
        """The column of each entry."""
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.values))

    def ends_of_runs(self) -> Tensor:
        """Mark the last entry with each value in sorted columns. Gaps have no value."""
        values = self.values
        last = torch.empty_like(values, dtype=torch.bool)
        torch.ne(values[:-1], values[1:], out=last[:-1])
        return last.index_fill_(0, self.starts[1:] - 1, True).logical_and_(values == values)


class BinRanges(NamedTuple):
    """The least and greatest value in each bin, feature after feature."""

    lowest: Tensor  # (bins,) float64
    highest: Tensor  # (bins,) float64
    starts: Tensor  # (features + 1,) int64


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
    is_random: bool = False  # Whether each drawn feature offers one random cut, and not its best.
    min_weight_leaf: int = 0  # In the units of Growth.samples.


class Growth(NamedTuple):
    """A batch of trees being grown. A node is a run of samples, which splitting reorders.

    A tree has fewer splits than samples, so its nodes are stored from its first sample's index.
    """

    bins: Bins
    has_subsets: bool
    rule: SplitRule
    labels: Tensor  # (rows,) int32; empty for regression
    targets: Tensor  # (rows, outputs) float64; empty for classification
    feature_orders: Tensor  # (orders, n) int32: shuffles of the n usable features; a node reads one
    samples: Tensor  # (samples, 2) int32: row and weight; a tree's weights sum to below 2**31
    tree_starts: Tensor  # (trees + 1,) int64
    n_nodes: Tensor  # (trees,) int64
    tests: Tensor  # (samples, 4) int64: each node's FEATURE, LOW, HIGH and GAPS_GO_RIGHT
    gains: Tensor  # (samples,) float64: each node's fall in weighted impurity
    links: Tensor  # (2 * samples,) int32: as in Trees, but a mixed leaf is ~(n_classes + START)
    leaf_starts: Tensor  # (2 * samples,) int32: START of the leaf at this link
    leaf_stops: Tensor  # (samples,) int32: STOP of the leaf that starts here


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
    gaps_right: Tensor  # (batch,) int64
    sides: Tensor  # (batch, 3, classes) int64: class weights on the left, the right and in gaps


# Columns of scored stumps, (batch, SIDES + 3 * classes) int64. BELOW and ABOVE hold the bits of the
# float64 values beside the cut. NEXT is the entry above it, or -1. The rest is as in Cuts.
BELOW, ABOVE, COLUMN, GAP_SIDE, NEXT, SIDES = range(6)


class SparseBins(NamedTuple):
    """Binned columns, of which those that came sparse stay so."""

    dense: Tensor  # (dense features, rows) uint8
    place: Tensor  # (features,) int64: a feature's row of `dense`, or -1
    common: Tensor  # (features,) uint8: the bin of a sparse feature's zeros; 0 for the others
    starts: Tensor  # (features + 1,) int64 into `rows` and `codes`
    rows: Tensor  # (entries,) int32: where a sparse feature is not in its common bin
    codes: Tensor  # (entries,) uint8
    n_bins: Tensor  # (features,) int64, not counting GAP_BIN
    is_subset: Tensor  # (features,) bool

    def by_column(self) -> Tensor:
        """Every cell, as (features, rows) uint8."""
        if len(self.dense) == len(self.place):
            return self.dense
        codes = self.common[:, None].repeat(1, self.dense.shape[1])
        codes[self.place >= 0] = self.dense
        codes[torch.repeat_interleave(self.starts.diff()), self.rows] = self.codes
        return codes


class NewtonRule(NamedTuple):
    """How boosted trees are grown."""

    learning_rate: float
    l2: float
    max_step: float  # Before the learning rate.
    max_depth: int
    max_leaves: int  # Grow best first to this many; or 0, to open every node down to max_depth.
    min_samples_leaf: int
    max_features: int
    sample_below: int  # A row is used if its 32-bit draw is below this.
    smoothing: float  # For the order of categories, as a share of the root's Hessian.
    monotone: Tensor  # (features,) int64 signs; empty without constraints
    groups: Tensor  # (features, words) int64: the bits of the groups that a feature may join


class Boosting(NamedTuple):
    """A model being boosted. Trees are written to the `slot` of a round, to be packed later.

    A round has one tree for each output, or one with vector leaves.
    """

    rule: NewtonRule
    loss: int
    unit: float  # Gradients are stored divided by this, to suit float32.
    has_counts: bool  # Whether a row count follows the words. If not, Hessians serve.
    has_repeats: bool  # Whether the weights are whole, and act exactly as repeated rows.
    is_even: bool  # Whether every weight is 1.
    first_row: int  # Among the rows of all ranks.
    feature_orders: Tensor  # (orders, features) int32
    labels: Tensor  # (rows,) int64; empty for regression
    targets: Tensor  # (outputs, rows) float64; empty for classification
    weights: Tensor  # (rows,) float32; 0 for a row that is not trained on
    whole_weights: Tensor  # (rows,) int32: in proportion to those, and below 2**31 in all
    held_weights: Tensor  # (rows,) float32, for the held-out loss; empty if none is held out
    raw: Tensor  # (outputs, rows) float64
    gradients: Tensor  # (outputs, rows) float32, unweighted
    hessians: Tensor
    leaf_of: Tensor  # (trees, rows) int32: in the latest round
    bounds: Tensor  # (trees, leaves, 2) float64: what monotonic constraints allow those leaves
    shapes: Tensor  # (slots, trees, 2) int64: the number of nodes, and the depth
    tests: Tensor  # (slots, trees, nodes, 4) int64, as in Growth
    gains: Tensor  # (slots, trees, nodes) float64
    links: Tensor  # (slots, trees, nodes, 2) int32, as in Trees
    values: Tensor  # (slots, trees, nodes + 1, outputs of a tree) float64
    leaf_weights: Tensor  # (slots, trees, parts, nodes + 1) int32: to be summed over the parts
