"""The search space of an SVM: its outer, inner and kernel-specific parameters."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    FloatDistribution,
    distribution_to_json,
    json_to_distribution,
)
from scipy import sparse

from optuna_nrga.model_selection.evaluation import CandidateError, CrossValidation, EstimatorInfo
from optuna_nrga.model_selection.param_space.default_ranges import (
    PAPER_RANGES,
    compute_data_scales,
    compute_default_ranges,
)
from optuna_nrga.model_selection.param_space.distributions import (
    Distributions,
    Parameter,
    contains_value,
    find_nearest_value,
    get_choices_or_bounds,
    parse_parameter,
)
from optuna_nrga.preprocessing import RELEVANCES, SCALINGS, AutoScaler
from optuna_nrga.samplers import denormalize_value, get_default_inner_names, is_penalty
from optuna_nrga.svm import KERNEL_PARAMS, NU_SVC

SpaceArgument = Mapping[str, Any] | str | None

_KERNEL_SPECIFIC_PARAMS = {"gamma", "degree", "coef0"}
_BOUND_SHIFT_FACTOR = 4.0  # A default bound follows the preprocessing in powers of this factor.
# The normalized initial values of the inner parameters if the estimator's are out of range. A low C
# and a large epsilon make the first fit fast.
_INITIAL_NORMALIZED_PENALTY = 0.25
_INITIAL_NORMALIZED_VALUE = 0.6


def _parse_space(space: SpaceArgument, model: EstimatorInfo) -> dict[str, Parameter]:
    """Return the parameters of `space`, each validated against the estimator."""
    if model.svm is None and not (isinstance(space, Mapping) and space):
        svm_names = ", ".join(prefix.removesuffix("__") for prefix in model.svm_prefixes)
        problem = f"several SVMs ({svm_names})" if svm_names else "no kernel SVM"
        raise ValueError(
            f"The estimator has {problem}, so there are no default ranges. Specify the parameters "
            "to search in `space`."
        )
    if isinstance(space, str) and space == "paper":
        space = {model.prefix + name: distribution for name, distribution in PAPER_RANGES.items()}
    if not isinstance(space, Mapping | None):
        raise ValueError(f"space must be None, 'paper' or one dict of parameters, not {space!r}.")
    parameters = {name: parse_parameter(name, values) for name, values in (space or {}).items()}
    for name, parameter in parameters.items():
        for value in get_choices_or_bounds(parameter.distribution):
            model.check_params({name: parameter.resolve_label(value)})
    return parameters


def _get_auto_scaler_choices(model: EstimatorInfo, is_sparse: bool) -> dict[str, list[Any]]:
    """Return the choices of each `AutoScaler` parameter that the user left at its default."""
    # Quantiles of many sparse columns are slow to compute, and uninformative for counts.
    scalings = [scaling for scaling in SCALINGS if not (is_sparse and scaling == "quantile")]
    relevances = RELEVANCES[:1] if model.is_outlier_detector else RELEVANCES
    choices_by_name: dict[str, list[Any]] = {"scaling": scalings, "relevance": list(relevances)}
    return {
        f"{step_name}__{name}": choices
        for step_name, step in model.estimator.get_params().items()
        if isinstance(step, AutoScaler)
        for name, choices in choices_by_name.items()
        if getattr(step, name) == choices[0]
    }


class SearchSpace:
    """The user's distributions, completed with default ranges for each kernel.

    Parameter values are in the form that a study stores, with labels for the choices that are
    objects. `resolve_objects` converts them to arguments of the estimator.

    Attributes:
        kernel_param_name: The full name of the SVM's `kernel` parameter, such as "svc__kernel".
        kernels: The kernels to search.
        user_distributions: Those of `space`, and those of any `AutoScaler` in the estimator.
        choice_objects: For each parameter with objects among its choices, the objects by label.
        inner_names: The parameters that an inner study searches on a fixed kernel matrix.
        widening_factors: By kernel and parameter name, the factors by which the current study has
            extended the lower and the upper bound of a default range.
    """

    def __init__(self, space: SpaceArgument, validation: CrossValidation) -> None:
        model = validation.model
        self._validation = validation
        self._model = model
        self._prefix = model.prefix
        self.kernel_param_name = model.prefix + "kernel"
        self._estimator_params = model.estimator.get_params()
        self._parameters = _parse_space(space, model)
        self._add_auto_scaler_parameters()
        self.user_distributions = {
            name: parameter.distribution for name, parameter in self._parameters.items()
        }
        self.choice_objects = {
            name: parameter.objects_by_label
            for name, parameter in self._parameters.items()
            if parameter.objects_by_label
        }
        svm_params = model.get_svm_params({})
        self.inner_names = get_default_inner_names(
            [model.prefix + name for name in svm_params] if model.svm else self.user_distributions
        )

        svm_kernel = svm_params.get("kernel")
        self._estimator_kernel = svm_kernel if isinstance(svm_kernel, str) else "callable"
        self.kernels: list[str] = [self._estimator_kernel]
        if kernel_distribution := self.user_distributions.get(self.kernel_param_name):
            self.kernels = get_choices_or_bounds(kernel_distribution)

        # The default ranges of each kernel are computed with the reference preprocessing.
        self._reference_preprocessing: dict[str, Any] = {}
        self._default_ranges: dict[str, Distributions] = {}
        self._range_cache: dict[str, Distributions] = {}  # For other preprocessing parameters.
        self._named_gammas: dict[str, float] = {}
        self.widening_factors: dict[str, dict[str, list[float]]] = {}
        if model.svm is None:
            return
        self._check_precomputed_kernel()
        if space != "paper":
            self._check_kernel_params_are_used()
        self._reference_preprocessing = self._find_reference_preprocessing()
        self._default_ranges = {
            kernel: self._compute_ranges(kernel, self._reference_preprocessing)
            for kernel in self.kernels
        }

    def _add_auto_scaler_parameters(self) -> None:
        is_sparse = sparse.issparse(self._validation.data.X)
        for name, choices in _get_auto_scaler_choices(self._model, is_sparse).items():
            is_step_replaced = any(name.startswith(f"{other}__") for other in self._parameters)
            if not is_step_replaced:
                self._parameters.setdefault(name, parse_parameter(name, choices))

    def _check_precomputed_kernel(self) -> None:
        is_precomputed = self._estimator_kernel == "precomputed"
        if any((kernel == "precomputed") != is_precomputed for kernel in self.kernels):
            raise ValueError(
                "kernel='precomputed' must be set on the estimator and cannot be searched with "
                f"other kernels, but the estimator has kernel={self._estimator_kernel!r} and "
                f"space[{self.kernel_param_name!r}] is {self.kernels}."
            )

    def _check_kernel_params_are_used(self) -> None:
        used_names = {name for kernel in self.kernels for name in KERNEL_PARAMS.get(kernel, ())}
        for name in _KERNEL_SPECIFIC_PARAMS - used_names:
            if self._prefix + name in self.user_distributions:
                raise ValueError(
                    f"space has {self._prefix + name!r}, which the kernels {self.kernels} ignore."
                )

    def _find_reference_preprocessing(self) -> dict[str, Any]:
        """Return the preprocessing parameters with which the default ranges are computed.

        The first values that can be fitted are used: those nearest to the estimator's, the lower
        bounds, or the upper bounds. The fit also detects invalid features before the first trial.
        """
        distributions = self._model.get_preprocessing_params(self.user_distributions)
        errors = []
        for normalized_value in (None, 0.0, 1.0) if distributions else (None,):
            params = {}
            for name, distribution in distributions.items():
                if normalized_value is None:
                    estimator_value = self._estimator_params.get(name)
                    params[name] = find_nearest_value(distribution, estimator_value)
                else:
                    params[name] = denormalize_value(distribution, normalized_value)
            try:
                self._validation.get_training_problem(self.resolve_objects(params))
            except CandidateError as error:
                errors.append(error.__cause__ or error)
            else:
                return params
        raise errors[0]

    def _select_default_param_names(self, kernel: str) -> set[str]:
        """Return the SVM parameters, without the prefix, that get a default range."""
        svm = self._model.svm
        formulation = self._model.formulation
        kernel_params = set(KERNEL_PARAMS.get(kernel, ()))

        # These are searched only if the user left them at scikit-learn's default.
        optional_names: set[str] = set()
        if kernel != self._estimator_kernel:
            # The estimator's degree and coef0 apply to its kernel, and not to the other kernels.
            optional_names |= kernel_params - {"gamma"}
        if formulation.is_regression or formulation is NU_SVC:
            optional_names |= {"epsilon", "tol"}
        default_svm = formulation.sklearn_class()
        unchanged_names = {
            name for name in optional_names if getattr(svm, name) == getattr(default_svm, name)
        }
        names = {"C", "nu"} | unchanged_names | (kernel_params & {"gamma"})
        return names.intersection(svm.get_params())

    def _compute_ranges(self, kernel: str, preprocessing: Mapping[str, Any]) -> Distributions:
        """Return the default ranges for the features that `preprocessing` passes to the SVM."""
        names = self._select_default_param_names(kernel)
        params = dict(preprocessing)
        # The scales are equal for all built-in kernels. Only a callable kernel must be evaluated.
        if kernel in self.choice_objects.get(self.kernel_param_name, ()):
            params[self.kernel_param_name] = kernel
        problem = self._validation.get_training_problem(self.resolve_objects(params))
        scales = compute_data_scales(problem)
        self._named_gammas = self._named_gammas or scales.named_gammas
        ranges = compute_default_ranges(kernel, names, scales)
        return {self._prefix + name: distribution for name, distribution in ranges.items()}

    def resolve_objects(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return `params` with each label replaced by the user's object."""
        return {
            name: self._parameters[name].resolve_label(value) if name in self._parameters else value
            for name, value in params.items()
        }

    def serialize_default_ranges(self) -> dict[str, dict[str, str]]:
        """Return the JSON of each default distribution, by kernel and parameter name."""
        return {
            kernel: {name: distribution_to_json(ranges[name]) for name in ranges}
            for kernel, ranges in self._default_ranges.items()
        }

    def restore_default_ranges(self, serialized: Mapping[str, Mapping[str, str]]) -> None:
        """Replace the default ranges with those that a study stored when it was created."""
        for kernel in self._default_ranges.keys() & serialized.keys():
            self._default_ranges[kernel] = {
                name: json_to_distribution(text) for name, text in serialized[kernel].items()
            }

    def get_kernel_distributions(self, kernel: str) -> Distributions:
        """Return all distributions that apply to `kernel`, with the inner parameters last."""
        return self._apply_widening(kernel, self._get_initial_distributions(kernel))

    def get_widenable_names(self, kernel: str) -> list[str]:
        """Return those of C and gamma that have a default range."""
        default_names = self._default_ranges.get(kernel, {}).keys() - self.user_distributions.keys()
        return sorted(default_names & {self._prefix + "C", self._prefix + "gamma"})

    def _apply_widening(self, kernel: str, distributions: Distributions) -> Distributions:
        for name, (low_factor, high_factor) in self.widening_factors.get(kernel, {}).items():
            initial: Any = distributions[name]
            if name not in self.user_distributions:
                low, high = initial.low / low_factor, initial.high * high_factor
                distributions[name] = FloatDistribution(low, high, log=True)
        return distributions

    def _get_initial_distributions(self, kernel: str) -> Distributions:
        distributions = self._default_ranges.get(kernel, {}) | self.user_distributions
        names = set(distributions)
        if self._model.svm:
            unused_names = _KERNEL_SPECIFIC_PARAMS.difference(KERNEL_PARAMS.get(kernel, ()))
            names -= {self._prefix + name for name in unused_names}
        sorted_names = sorted(names, key=lambda name: (name in self.inner_names, name))
        return {name: distributions[name] for name in sorted_names}

    def get_distributions(self, params: Mapping[str, Any]) -> Distributions:
        """Return the distributions for the kernel and the preprocessing in `params`."""
        kernel = self.get_kernel_name(params)
        distributions = self._get_initial_distributions(kernel)
        for name, target in self._get_ranges_for_preprocessing(params).items():
            if name in distributions and name not in self.user_distributions:
                distributions[name] = _shift_range(distributions[name], target)
        return self._apply_widening(kernel, distributions)

    def _get_ranges_for_preprocessing(self, params: Mapping[str, Any]) -> Distributions:
        """Return the exact default ranges for the output of the preprocessing in `params`."""
        kernel = self.get_kernel_name(params)
        preprocessing = {
            name: params.get(name, reference_value)
            for name, reference_value in self._reference_preprocessing.items()
        }
        if preprocessing == self._reference_preprocessing:
            return self._default_ranges.get(kernel, {})
        cache_key = repr((kernel, preprocessing))
        if cache_key not in self._range_cache:
            self._range_cache[cache_key] = self._compute_ranges(kernel, preprocessing)
        return self._range_cache[cache_key]

    def get_untuned_params(self, kernel: str) -> dict[str, Any]:
        """Return the point of the space that is nearest to the estimator with `kernel`."""
        distributions = self.get_kernel_distributions(kernel)
        params = dict(self._estimator_params)
        if self._model.svm:
            params |= self._reference_preprocessing | {self.kernel_param_name: kernel}

        gamma_name = self._prefix + "gamma"
        gamma = params.get(gamma_name)
        if isinstance(gamma, str) and not contains_value(distributions.get(gamma_name), gamma):
            params[gamma_name] = self._named_gammas.get(gamma)

        inner_names = distributions.keys() & self.inner_names
        is_in_range = all(
            contains_value(distributions[name], params.get(name)) or distributions[name].single()
            for name in inner_names
        )
        if not is_in_range:  # The estimator's values do not suit the units of the data.
            for name in inner_names:
                normalized_value = (
                    _INITIAL_NORMALIZED_PENALTY if is_penalty(name) else _INITIAL_NORMALIZED_VALUE
                )
                params[name] = denormalize_value(distributions[name], normalized_value)
        return {
            name: find_nearest_value(distribution, params.get(name))
            for name, distribution in distributions.items()
        }

    def is_untuned(self, params: Mapping[str, Any]) -> bool:
        """Return whether `params` equal the estimator's parameters, ignoring `tol`."""
        estimator_gamma = self._estimator_params.get(self._prefix + "gamma")
        named_gamma = self._named_gammas.get(str(estimator_gamma), math.nan)

        def is_equal(value: Any, estimator_value: Any) -> bool:
            if not (isinstance(value, float) and isinstance(estimator_value, str | float | int)):
                return repr(value) == repr(estimator_value)
            expected = named_gamma if isinstance(estimator_value, str) else estimator_value
            return math.isclose(value, expected, rel_tol=1e-6)

        return all(
            is_equal(value, self._estimator_params[name])
            for name, value in params.items()
            if name != self._prefix + "tol"
        )

    def has_same_range(
        self, name: str, params: Mapping[str, Any], other_params: Mapping[str, Any]
    ) -> bool:
        """Return whether two candidates have the same kernel and the same range of `name`."""
        if self.get_kernel_name(params) != self.get_kernel_name(other_params):
            return False
        return self.get_distributions(params)[name] == self.get_distributions(other_params)[name]

    def get_kernel_name(self, params: Mapping[str, Any]) -> str:
        return str(params.get(self.kernel_param_name, self.kernels[0]))

    def get_constant_params(self, kernel: str) -> dict[str, Any]:
        """Return the parameters whose distribution has a single value."""
        return {
            name: get_choices_or_bounds(distribution)[0]
            for name, distribution in self.get_kernel_distributions(kernel).items()
            if distribution.single()
        }

    def count_outer_params(self) -> int:
        """Return the number of outer parameters that vary under at least one kernel."""
        searched_names = {
            name
            for kernel in self.kernels
            for name, distribution in self.get_kernel_distributions(kernel).items()
            if not distribution.single()
        }
        return len(searched_names - self.inner_names)

    def choose_outer_params(
        self, choose_value: Callable[[str, BaseDistribution], Any]
    ) -> tuple[dict[str, Any], Distributions]:
        """Return the outer parameters from `choose_value`, and the inner distributions for them."""
        # The kernel and the preprocessing come first, because the other ranges depend on them.
        preprocessing_names = sorted(self._model.get_preprocessing_params(self.user_distributions))
        outer_params = {
            name: choose_value(name, self.user_distributions[name])
            for name in [self.kernel_param_name, *preprocessing_names]
            if name in self.user_distributions and name not in self.inner_names
        }
        inner_distributions = {}
        for name, distribution in self.get_distributions(outer_params).items():
            if name in self.inner_names:
                inner_distributions[name] = distribution
            elif name not in outer_params:
                outer_params[name] = choose_value(name, distribution)
        return outer_params, inner_distributions


def _shift_range(reference: BaseDistribution, target: BaseDistribution) -> BaseDistribution:
    """Move the bounds of a log range towards those of `target` in powers of `_BOUND_SHIFT_FACTOR`.

    Most changes of the preprocessing then leave the range unchanged, which CMA-ES requires.
    """
    if not (isinstance(reference, FloatDistribution) and isinstance(target, FloatDistribution)):
        return reference
    if not reference.log:
        return reference

    def shift_bound(bound: float, target_bound: float) -> float:
        exponent = int(math.log(target_bound / bound, _BOUND_SHIFT_FACTOR))
        return bound * _BOUND_SHIFT_FACTOR**exponent

    low = shift_bound(reference.low, target.low)
    high = shift_bound(reference.high, target.high)
    return FloatDistribution(low, high, log=True)
