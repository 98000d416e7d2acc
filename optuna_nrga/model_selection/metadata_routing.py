"""Routes the keyword arguments of `NRGASearchCV.fit` to the estimator, splitter and scorers."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from sklearn.model_selection import GroupKFold
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from optuna_nrga._utils import get_final_step
from optuna_nrga.model_selection.evaluation import Metadata


def build_router(search: Any, scorers: Mapping[str, Any]) -> Any:
    """Return the `MetadataRouter` of an `NRGASearchCV`."""
    # An integer `cv` keeps groups separate, so it must request `groups` as `GroupKFold` does.
    is_fold_count = search.cv is None or isinstance(search.cv, Integral)
    splitter = GroupKFold() if is_fold_count else search.cv
    estimator_mapping = MethodMapping().add(caller="fit", callee="fit")
    splitter_mapping = MethodMapping().add(caller="fit", callee="split")
    scorer_mapping = MethodMapping().add(caller="fit", callee="score")
    scorer_mapping.add(caller="score", callee="score")

    router = MetadataRouter(owner=search)
    router.add(estimator=search.estimator, method_mapping=estimator_mapping)
    router.add(splitter=splitter, method_mapping=splitter_mapping)
    named_scorers = {f"scorer_{name}": scorer for name, scorer in scorers.items()}
    return router.add(**named_scorers, method_mapping=scorer_mapping)


def route_by_request(
    search: Any, scorer_names: Iterable[str], fit_params: Mapping[str, Any]
) -> dict[str, Any]:
    """Convert `fit_params` to arguments of `SVMObjective` when metadata routing is enabled."""
    routed_params = process_routing(search, "fit", **fit_params)
    score_params = {name: dict(routed_params[f"scorer_{name}"].score) for name in scorer_names}
    estimator_params = dict(routed_params.estimator.fit)
    metadata = None
    if estimator_params or any(score_params.values()):
        metadata = Metadata(estimator_params, score_params, is_routed=True)
    return {"groups": routed_params.splitter.split.get("groups"), "metadata": metadata}


def route_by_name(estimator: Any, fit_params: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `fit_params` to arguments of `SVMObjective` when metadata routing is disabled."""
    remaining_params = dict(fit_params)
    prefix, _ = get_final_step(estimator)
    final_step_weights = remaining_params.pop(prefix + "sample_weight", None)
    sample_weight = remaining_params.pop("sample_weight", final_step_weights)
    groups = remaining_params.pop("groups", None)
    metadata = Metadata(remaining_params, {}, is_routed=False) if remaining_params else None
    return {"groups": groups, "sample_weight": sample_weight, "metadata": metadata}
