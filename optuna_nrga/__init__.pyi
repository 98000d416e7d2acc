from . import plots as plots
from .benchmarking import compare_samplers as compare_samplers
from .io import TunedModel as TunedModel, as_sklearn as as_sklearn, load_model as load_model
from .model_selection import (
    GridSearchCV as GridSearchCV,
    NRGASearchCV as NRGASearchCV,
    RandomizedSearchCV as RandomizedSearchCV,
    SVMObjective as SVMObjective,
    assess as assess,
)
from .model_selection.evaluation import BlockKFold as BlockKFold
from .nested_study import (
    copy_nested_study as copy_nested_study,
    delete_nested_study as delete_nested_study,
    evaluation_study as evaluation_study,
    inner_study as inner_study,
    nested as nested,
)
from .preprocessing import AutoScaler as AutoScaler
from .samplers import NRGASampler as NRGASampler
from .storage import open_storage as open_storage
from .svm import (
    SVC as SVC,
    SVR as SVR,
    NuSVC as NuSVC,
    NuSVR as NuSVR,
    OneClassSVM as OneClassSVM,
    export_libsvm as export_libsvm,
)

__version__: str
