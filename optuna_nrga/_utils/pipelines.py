"""Access to the steps of scikit-learn pipelines, including nested ones."""

from typing import Any

from sklearn.pipeline import Pipeline


def get_final_step(estimator: Any) -> tuple[str, Any]:
    """Return the parameter prefix of a pipeline's final step, such as "svc__", and that step."""
    prefix = ""
    while isinstance(estimator, Pipeline):
        name, estimator = estimator.steps[-1]
        prefix += f"{name}__"
    return prefix, estimator


def get_preprocessing_steps(estimator: Any) -> list[Any]:
    """Return the steps before the final step, in order, without `None` and "passthrough"."""
    steps = []
    while isinstance(estimator, Pipeline):
        for _, step in estimator.steps[:-1]:
            if step is not None and step != "passthrough":
                steps.append(step)
        _, estimator = estimator.steps[-1]
    return steps
