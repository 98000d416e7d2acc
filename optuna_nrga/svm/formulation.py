"""LIBSVM's five formulations, as special cases of the dual in `solver/_compiled/smo.py`.

See Chang and Lin, "LIBSVM: A Library for Support Vector Machines". With b = `dual_coef`, targets t
and sample weights w:

    c_svc        t = +-1   0 <= +-b <= C w
    epsilon_svr  t = y     |b| <= C w
    nu_svc       t = 0     0 <= +-b <= w     The b of each sign sum to +-nu sum(w) / 2.
    nu_svr       t = y     0 <= +-b <= C w   The same sums times C. Each row has a b of each sign.
    one_class    t = 0     0 <= b <= w       sum(b) = nu sum(w).
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sklearn import svm

from optuna_nrga.svm.kernels.functions import Kernel


class Penalties(NamedTuple):
    """The parameters that change a dual but not its kernel. An absent epsilon or nu is 0."""

    C: float
    epsilon: float = 0.0
    nu: float = 0.0

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Penalties:
        """Return the penalties of an SVM's parameters. An absent or zero C becomes 1."""
        C, epsilon, nu = (float(params.get(name, 0.0)) for name in cls._fields)
        return cls(C or 1.0, epsilon, nu)


class Formulation(NamedTuple):
    """One type of SVM.

    Attributes:
        name: The `svm_type` in LIBSVM's model files.
        sklearn_class: scikit-learn's estimator class.
        nu_fraction: Each equality constraint fixes its sum to nu_fraction * nu * the sum of the
            bounds of all the dual's variables. It is 0 for a formulation without nu.
    """

    name: str
    sklearn_class: type
    has_classes: bool = False
    is_regression: bool = False
    nu_fraction: float = 0.0

    @property
    def has_two_equalities(self) -> bool:
        """Whether a dual has two equality constraints instead of one."""
        return bool(self.nu_fraction) and (self.has_classes or self.is_regression)

    @property
    def takes_class_weight(self) -> bool:
        """LIBSVM applies class weights to C, so `NuSVC` ignores its `class_weight`."""
        return self.has_classes and not self.nu_fraction

    def make_kernel(self, params: Mapping[str, Any]) -> Kernel:
        """Return the kernel of an SVM's parameters. `params["gamma"]` must be numeric."""
        if self is ONE_CLASS and params["kernel"] == "linear":
            # The solver's linear kernel is centred, which is valid only if sum(dual_coef) = 0.
            return Kernel("poly", gamma=1.0, coef0=0.0, degree=1)
        return Kernel.from_params(params)


C_SVC = Formulation("c_svc", svm.SVC, has_classes=True)
EPSILON_SVR = Formulation("epsilon_svr", svm.SVR, is_regression=True)
NU_SVC = Formulation("nu_svc", svm.NuSVC, has_classes=True, nu_fraction=1 / 2)
NU_SVR = Formulation("nu_svr", svm.NuSVR, is_regression=True, nu_fraction=1 / 4)
ONE_CLASS = Formulation("one_class", svm.OneClassSVM, nu_fraction=1.0)
_FORMULATIONS = C_SVC, EPSILON_SVR, NU_SVC, NU_SVR, ONE_CLASS
SVM_CLASSES: Any = tuple(formulation.sklearn_class for formulation in _FORMULATIONS)


def get_formulation(svm_class: type) -> Formulation:
    """Return the formulation of a subclass of one of the `SVM_CLASSES`."""
    return next(
        formulation
        for formulation in _FORMULATIONS
        if issubclass(svm_class, formulation.sklearn_class)
    )
