"""Gradient boosting (Friedman), with Newton steps on binned columns."""

from torchens.ensembles.gradient_boosting.estimators import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
)

__all__ = ["GradientBoostingClassifier", "GradientBoostingRegressor"]
