"""Unfitted copies of members, whichever library they come from."""

from typing import Any

from sklearn.base import BaseEstimator, clone

from torchens.core.estimator import Estimator


def unfitted(given: Any) -> Any:
    """As `clone`, which refuses a CatBoost model for copying its `cat_features`."""
    if isinstance(given, list | tuple) and not hasattr(given, "_fields"):
        return type(given)(map(unfitted, given))
    if type(given) is dict:
        return {name: unfitted(value) for name, value in given.items()}
    try:
        return clone(given, safe=False)
    except RuntimeError:
        if not hasattr(given, "get_params"):
            raise
        return rebuilt(given)


def rebuilt(given: Any) -> Any:
    return type(given)(**unfitted(given.get_params(deep=False)))


def unlogged(model: Any) -> Any:
    """The same model, set to make no run. Ours may be inside a pipeline."""
    if isinstance(model, Estimator):
        return model.set_params(log_dir=None)
    given = model.get_params() if isinstance(model, BaseEstimator) else ()
    if nested := [name for name in given if name.endswith("__log_dir")]:
        model.set_params(**dict.fromkeys(nested))
    return model


def seeded(template: Any, key: int) -> Any:
    """An unfitted copy that has a seed and, if it is ours, reports to no one."""
    member = unfitted(template)
    if isinstance(member, Estimator):  # It hands seeds down to its own members.
        member.log_dir, member.verbose = None, False
        member.random_state = key if member.random_state is None else member.random_state
    else:
        set_seeds(member, key, keep_given=True)
    return member


def set_seeds(member: Any, key: int, *, keep_given: bool) -> None:
    """Its own `random_state`, and those of the estimators inside it."""
    if hasattr(member, "get_params"):
        seeds = {k: v for k, v in member.get_params().items() if k.endswith("random_state")}
        names = [name for name, given in seeds.items() if given is None or not keep_given]
        member.set_params(**dict.fromkeys(names, key >> 1))  # Some libraries take 31 bits.
