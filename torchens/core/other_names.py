"""What scikit-learn, XGBoost and Ensemble-Pytorch call our settings, for a helpful error."""

from collections.abc import Collection

# Their name, and ours. Of several, it is the first that the estimator has.
OURS = {
    "alpha": ("quantile", "weight_decay"),
    "colsample_bylevel": ("max_features",),
    "colsample_bynode": ("max_features",),
    "colsample_bytree": ("max_features",),
    "cuda": ("device",),
    "early_stopping_rounds": ("n_iter_no_change",),
    "estimator": ("module",),
    "eta": ("learning_rate",),
    "eval_metric": ("metric",),
    "interaction_constraints": ("interaction_cst",),
    "learning_rate": ("lr",),
    "learning_rate_init": ("lr",),
    "max_bin": ("max_bins",),
    "max_iter": ("epochs", "n_estimators"),
    "max_leaves": ("max_leaf_nodes",),
    "min_child_weight": ("min_samples_leaf",),
    "monotone_constraints": ("monotonic_cst",),
    "multi_strategy": ("vector_leaves",),
    "objective": ("loss",),
    "quantile_alpha": ("quantile",),
    "reg_lambda": ("l2_regularization",),
    "scale_pos_weight": ("class_weight",),
    "scoring": ("metric",),
    "seed": ("random_state",),
    "solver": ("optimizer",),
    "validation_fraction": ("cv",),
    "verbosity": ("verbose",),
    "voting_strategy": ("voting",),
}
_OF_NETWORKS = {"estimator", "estimator_args", "cuda"}  # Ensemble-Pytorch has our classes' names.


def refuse_unknown(
    owner: str, given: Collection[str], known: Collection[str], error: type[Exception]
) -> None:
    """Name every argument that the estimator lacks, if one of them has a counterpart."""
    unknown = [name for name in given if name not in known]
    ours = {name: [own for own in OURS.get(name, ()) if own in known] for name in unknown}
    advice = [f"For {name}, use {own[0]}." for name, own in ours.items() if own]
    if "estimator_args" in unknown and "module" in known:
        advice.append("For estimator_args, pass functools.partial(Network, **args) as module.")
    if "module" not in known and "n_estimators" in given and _OF_NETWORKS.intersection(unknown):
        advice = ["To train copies of a network, use DeepEnsembleClassifier or its regressor."]
    if advice:
        raise error(f"{owner} does not take {', '.join(unknown)}. {' '.join(advice)}")
