"""The bookkeeping of one boosted tree: its units, its nodes, and writing it out."""

from typing import Any

import numpy as np

from torchens.trees import newton, rules
from torchens.trees.engines.numba.boosting.plan import (
    CHILD,
    DEPTH,
    G_SCALE,
    H_SCALE,
    IS_OPEN,
    IS_PARTED,
    KEPT,
    L2,
    LEAST,
    MOST,
    N_NODES,
    NODE_GAIN,
    NODE_KEY,
    NUMBER,
    SLOT,
    SMOOTHING,
    TREE_INDEX,
    TREE_KEY,
)
from torchens.trees.engines.numba.boosting.search import LEFT_SUMS, SCORE, least_size
from torchens.trees.engines.numba.jit import Array, inlined
from torchens.trees.layout import FEATURE, GAP_BIN, HIGH, MIDDLE
from torchens.trees.rules import LOW_32


@inlined
def set_units(state: Any, space: Any, own: int) -> None:
    units, first, pull, curvature = space.units[own], space.job[own, TREE_INDEX], 0.0, 0.0
    for k in range(first, first + state.values.shape[3]):
        gradients = hessians = 0.0
        for sums in space.block_sums:
            gradients, hessians = gradients + sums[k, 0], hessians + sums[k, 1]
        pull, curvature = max(pull, gradients), max(curvature, hessians)
    units[G_SCALE] = newton.scale_for(pull)
    units[H_SCALE] = newton.scale_for(curvature + state.rule.l2)
    units[L2] = state.rule.l2 * units[H_SCALE]


@inlined
def open_root(state: Any, space: Any, own: int) -> None:
    total, free = space.sums[own, 0, 0], space.free[own]
    for k in range(len(total)):
        total[k] = 0
        for shard in range(space.spans.shape[1]):
            total[k] += space.found[own, shard, 0, LEFT_SUMS + k]
    space.units[own, SMOOTHING] = state.rule.smoothing * (total[0] & LOW_32)
    for index in range(len(free)):
        free[index] = index - 1 if index else len(free) - 1
    space.joinable[own, 0] = -1
    space.reals[own, 0, LEAST], space.reals[own, 0, MOST] = -np.inf, np.inf
    space.job[own, N_NODES] = 1
    _start_node(state, space, own, 0, 0, space.job[own, TREE_KEY])


@inlined
def open_children(state: Any, space: Any, own: int, node: int) -> int:
    """Make the children of a node from its best split, and return the first."""
    nodes, sums, reals, rule = space.nodes[own], space.sums[own], space.reals[own], state.rule
    child = nodes[node, CHILD] = space.job[own, N_NODES]
    space.job[own, N_NODES] += 2
    for k in range(sums.shape[2]):
        sums[child, 0, k] = sums[node, 1, k]
        sums[child + 1, 0, k] = sums[node, 0, k] - sums[node, 1, k]
    feature = nodes[node, FEATURE]
    least = reals[node, LEAST]
    most = reals[node, MOST]
    l2 = space.units[own, L2]
    sign = rule.monotone[feature] if len(rule.monotone) else 0
    middle = newton.between(sums[child, 0, 0], sums[child + 1, 0, 0], l2, least, most)
    for side in range(2):
        rise = sign * (2 * side - 1)
        reals[child + side, LEAST] = middle if rise > 0 else least
        reals[child + side, MOST] = middle if rise < 0 else most
        for word in range(rule.groups.shape[1]):
            joinable = space.joinable[own, node, word] & rule.groups[feature, word]
            space.joinable[own, child + side, word] = joinable
        key = rules.draw(nodes[node, NODE_KEY], side)
        _start_node(state, space, own, child + side, nodes[node, DEPTH] + 1, key)
    return child


@inlined
def _start_node(state: Any, space: Any, own: int, index: int, depth: int, key: int) -> None:
    node, (word, fewest) = space.nodes[own, index], least_size(state, space.units[own])
    node[FEATURE] = node[CHILD] = node[KEPT] = -1
    node[DEPTH], node[NODE_KEY], node[IS_PARTED] = depth, key, True
    is_large = (space.sums[own, index, 0, word] & LOW_32) >= 2 * fewest
    is_full = space.job[own, N_NODES] > 2 * state.tests.shape[2]
    node[IS_OPEN] = is_large and depth < state.rule.max_depth and not is_full


@inlined
def take_histogram(free: Array) -> int:
    free[0] -= 1
    return free[free[0] + 1]


@inlined
def release_histogram(free: Array, node: Array) -> None:
    if node[KEPT] >= 0:
        free[0] += 1
        free[free[0]], node[KEPT] = node[KEPT], -1


@inlined
def adopt_best(space: Any, own: int, n_groups: int, index: int, side: int) -> bool:
    """Give a node the best of its groups' splits, the lowest feature's in a tie, if it has one."""
    node, best = space.nodes[own, index], space.found[own, 0, side]
    for group in range(1, n_groups):
        other = space.found[own, group, side]
        if (other[SCORE], -other[FEATURE]) > (best[SCORE], -best[FEATURE]):
            best = other
    if not node[IS_OPEN] or best[SCORE] == 0:
        return False
    for field in range(MIDDLE):
        node[field] = best[field]
    for k in range(space.sums.shape[3]):
        space.sums[own, index, 1, k] = best[LEFT_SUMS + k]
    space.reals[own, index, NODE_GAIN] = np.int32(best[SCORE]).view(np.float32)
    return True


@inlined
def write_tree(state: Any, space: Any, own: int) -> None:
    """Number the nodes as the grower would have opened them, and the leaves by their links."""
    nodes, order, units = space.nodes[own], space.waiting[own], space.units[own]
    slot = space.job[own, SLOT]
    tree = space.job[own, TREE_INDEX]
    n_splits = space.job[own, N_NODES] >> 1
    order[0], size, depth, n_leaves = 0, 1, 1, 0
    for number in range(n_splits):  # Level by level.
        for child in range(nodes[order[number], CHILD], nodes[order[number], CHILD] + 2):
            order[size] = child
            size += nodes[child, CHILD] >= 0
    for node in range(2 * n_splits + 1 if state.rule.max_leaves else 0):  # Or best first.
        if nodes[node, CHILD] >= 0:
            order[nodes[node, CHILD] >> 1] = node
    for number in range(n_splits):
        nodes[order[number], NUMBER] = number

    per_step = units[H_SCALE] / units[G_SCALE]
    for number in range(max(1, n_splits)):
        node = order[number]
        for field in range(MIDDLE):  # A tree that never splits sends every row left.
            test = nodes[node, field] if n_splits else GAP_BIN * (field == HIGH)
            state.tests[slot, tree, number, field] = test
        gain = space.reals[own, node, NODE_GAIN] * per_step / units[G_SCALE]
        state.gains[slot, tree, number] = gain if n_splits else 0.0
        for side in range(2):
            child = nodes[node, CHILD] + side if n_splits else 0
            if nodes[child, CHILD] < 0:
                least, most = space.reals[own, child, LEAST], space.reals[own, child, MOST]
                for k in range(state.values.shape[3]):
                    step = newton.step(space.sums[own, child, 0, k], units[L2], least, most)
                    value = newton.leaf_value(step * per_step, state.rule.max_step)
                    state.values[slot, tree, n_leaves, k] = value * (
                        state.rule.learning_rate * state.unit
                    )
                state.bounds[tree, n_leaves, 0] = least * per_step
                state.bounds[tree, n_leaves, 1] = most * per_step
                nodes[child, NUMBER], depth = ~n_leaves, max(depth, nodes[child, DEPTH])
                n_leaves += 1
            state.links[slot, tree, number, side] = nodes[child, NUMBER]
    nodes[0, NUMBER] = 0 if n_splits else ~0
    state.shapes[slot, tree, 0], state.shapes[slot, tree, 1] = max(1, n_splits), depth
