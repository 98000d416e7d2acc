from .estimators import (
    SVC as SVC,
    SVR as SVR,
    NuSVC as NuSVC,
    NuSVR as NuSVR,
    OneClassSVM as OneClassSVM,
    clone_accelerated as clone_accelerated,
    convert_to_sklearn_svms as convert_to_sklearn_svms,
    copy_for_prediction as copy_for_prediction,
    get_sklearn_class as get_sklearn_class,
    is_supported_by_solver as is_supported_by_solver,
)
from .export import export_libsvm as export_libsvm
from .fit_cache import (
    FitCache as FitCache,
    FitInterceptor as FitInterceptor,
    PathStore as PathStore,
    RefitCache as RefitCache,
)
from .formulation import (
    C_SVC as C_SVC,
    NU_SVC as NU_SVC,
    ONE_CLASS as ONE_CLASS,
    SVM_CLASSES as SVM_CLASSES,
    Formulation as Formulation,
    Penalties as Penalties,
    get_formulation as get_formulation,
)
from .inspection import has_svm as has_svm, is_thread_safe as is_thread_safe
from .kernels.functions import (
    KERNEL_PARAMS as KERNEL_PARAMS,
    Kernel as Kernel,
    is_positive_definite as is_positive_definite,
)
from .kernels.matrix import benefits_from_shared_cache as benefits_from_shared_cache
from .memory_budget import (
    MemoryBudget as MemoryBudget,
    get_cache_size_limit as get_cache_size_limit,
)
from .model import Model as Model
from .solver.libsvm_backend import (
    LIBSVM_BYTES_PER_VALUE as LIBSVM_BYTES_PER_VALUE,
    LibsvmRegularizationPath as LibsvmRegularizationPath,
)
from .solver.problem import Problem as Problem, get_class_pairs as get_class_pairs
from .solver.regularization_path import (
    RegularizationPath as RegularizationPath,
    get_max_iterations as get_max_iterations,
)
from .solver.warm_start import CrossFoldWarmStart as CrossFoldWarmStart
