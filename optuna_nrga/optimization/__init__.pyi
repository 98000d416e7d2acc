from .gaussian_process import (
    GaussianProcess as GaussianProcess,
    fit_kernel_params as fit_kernel_params,
)
from .generational import (
    ConstrainedLoss as ConstrainedLoss,
    GenerationalOperators as GenerationalOperators,
    Population as Population,
)
from .genetic_search import GeneticSettings as GeneticSettings
from .initial_design import make_initial_point as make_initial_point
from .multi_fidelity import Fidelities as Fidelities, compute_log_ratios as compute_log_ratios
from .observations import (
    Observations as Observations,
    Request as Request,
    select_training_indices as select_training_indices,
)
from .optimizer import Optimizer as Optimizer, OptimizerSettings as OptimizerSettings
from .search_space import (
    Dimension as Dimension,
    PointSet as PointSet,
    Ridge as Ridge,
    SearchSpace as SearchSpace,
    make_point_key as make_point_key,
)
from .termination import TerminationRule as TerminationRule
from .warping import LossWarping as LossWarping
