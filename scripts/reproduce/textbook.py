"""Worked examples: AdaBoost on ten points, independent voters, the bootstrap and diversity."""

import math

import numpy as np
from sheet import Sheet

from torchens import (
    AdaBoostClassifier,
    BaggingClassifier,
    DecisionStumpClassifier,
    DecisionTreeClassifier,
    analysis,
)

_ROUNDS = [  # The threshold, the side that is +, e, alpha and Z.
    (2.5, "<", 3 / 10, 0.4236489302, 0.916515),
    (8.5, "<", 3 / 14, 0.6496414921, 0.820652),
    (5.5, ">", 2 / 11, 0.7520386984, 0.771389),
]
_DIVERSITY = {
    "disagreement": 0.15,
    "correlation": 0.326732,
    "q_statistic": 0.777778,
    "kappa": 0.318182,
}


def run(sheet: Sheet) -> None:
    ten_points(sheet)
    formulas(sheet)
    gini_stumps(sheet)


def ten_points(sheet: Sheet) -> None:
    x, y = np.arange(10)[:, None], np.array([1, 1, 1, -1, -1, -1, 1, 1, 1, -1])
    model = AdaBoostClassifier(target_error=0).fit(x, y)
    columns = "round", "predicts + when", "e", "alpha", "Z", "points wrong"
    sheet.heading("AdaBoost on ten points", *columns)
    stages = zip(_ROUNDS, model.estimators_, model.staged_predict(x), strict=True)
    for index, ((threshold, side, error, alpha, z), stump, labels) in enumerate(stages):
        own_side = ">" if stump.direction_ > 0 else "<"
        cut = sheet.exact(stump.threshold_, threshold if own_side == side else math.nan, 1)
        sheet.row(
            index + 1,
            f"x {own_side} {cut}",
            sheet.exact(model.estimator_errors_[index], error, 6),
            sheet.exact(model.estimator_weights_[index], alpha, 10),
            sheet.exact(model.normalizers_[index], z, 6),
            sheet.checked(np.sum(labels != y), 0, 0 if index == 2 else len(y), 0),
        )


def formulas(sheet: Sheet) -> None:
    sheet.heading("Formulas", "quantity", "published", "ours")

    def compare(name: str, ours: float, published: float) -> None:
        sheet.row(name, published, sheet.exact(ours, published, 6))

    compare("Error of 11 independent voters of error 0.25", analysis.vote_error(11, 0.25), 0.034328)
    compare("Hoeffding's bound on it", analysis.hoeffding_bound(11, 0.25), 0.252840)
    labels = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [80, 10, 5, 5], axis=1)
    for name, value in analysis.diversity(labels).mean().items():
        compare(f"`{name}` of (a, b, c, d) = (80, 10, 5, 5)", value, _DIVERSITY[name])

    x = np.arange(100_000)[:, None]  # A row that the only member drew has no out-of-bag answer.
    bag = BaggingClassifier(n_estimators=1, oob_score=True, random_state=0).fit(x, x[:, 0] < 9)
    share = np.isnan(bag.oob_decision_function_[:, 0]).mean()
    sheet.row("Share of rows in a bootstrap sample", 0.632, sheet.checked(share, 0.629, 0.635, 3))


def gini_stumps(sheet: Sheet) -> None:
    rng, n_problems, misses = np.random.default_rng(0), 2 * sheet.repeats, np.zeros(2, int)
    stumps = DecisionTreeClassifier(max_depth=1, random_state=0), DecisionStumpClassifier()
    for _ in range(n_problems):
        X, y, weights = rng.normal(size=(30, 3)), rng.random(30) < 0.5, rng.dirichlet(np.ones(30))
        errors = ((X[:, None] > X) != y[:, None, None]).T @ weights  # Of every cut.
        least = np.minimum(errors, 1 - errors).min()
        found = [weights @ (stump.fit(X, y, weights).predict(X) != y) for stump in stumps]
        misses += np.array(found) > least + 1e-6
    sheet.heading("Random problems on which a stump misses the least error", "stump", "ours")
    sheet.row("Gini", f"{misses[0]} of {n_problems}")
    sheet.row("Least error", f"{sheet.checked(misses[1], 0, 0, 0)} of {n_problems}")
