"""Every class's moments in one pass, where there are too many classes for a pass each."""

from torchens.trees.engines.compiling import Array, kernel, u


@kernel
def add_moments(x: Array, labels: Array, weights: Array, moments: Array) -> None:
    """West's update of (3, classes, columns): weight without gaps, mean, and summed squares."""
    for row in range(len(x)):
        label, weight = u(labels[row]), weights[row]
        sizes, means, squares = moments[0, label], moments[1, label], moments[2, label]
        for column in range(x.shape[1]):
            value = x[row, column]
            if value == value:
                sizes[column] += weight
                step = value - means[column]
                means[column] += step * (weight / sizes[column])
                squares[column] += weight * step * (value - means[column])
