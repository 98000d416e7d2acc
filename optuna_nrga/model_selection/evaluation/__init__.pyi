from .calibration import group_calibration_folds as group_calibration_folds
from .cross_validation import CandidateError as CandidateError, CrossValidation as CrossValidation
from .dataset import (
    REDUCTION_FACTOR as REDUCTION_FACTOR,
    Dataset as Dataset,
    Metadata as Metadata,
    RareClassError as RareClassError,
    Split as Split,
)
from .estimator_inspection import EstimatorInfo as EstimatorInfo, is_svm_pipeline as is_svm_pipeline
from .features import (
    explain_non_numeric_columns as explain_non_numeric_columns,
    to_canonical_csr as to_canonical_csr,
)
from .fold_interface import FoldScore as FoldScore
from .responses import CachedResponses as CachedResponses
from .scoring import (
    BINARY_METRICS as BINARY_METRICS,
    Scorer as Scorer,
    get_named_metrics as get_named_metrics,
    make_binary_scorer as make_binary_scorer,
    put_primary_metric_first as put_primary_metric_first,
)
from .splitters import (
    DEFAULT_FOLD_COUNT as DEFAULT_FOLD_COUNT,
    BlockKFold as BlockKFold,
    DefaultFolds as DefaultFolds,
    GroupTimeSeriesSplit as GroupTimeSeriesSplit,
    StoredFolds as StoredFolds,
    accepts_groups as accepts_groups,
)
