from .cells import escape_formula as escape_formula, make_label_key as make_label_key
from .conversion import as_sklearn as as_sklearn
from .data_file import Dialect as Dialect
from .feature_pipeline import make_preprocessing_steps as make_preprocessing_steps
from .model_file import load_model as load_model, save_model as save_model
from .schema import Schema as Schema
from .schema_inference import ColumnOptions as ColumnOptions
from .table import (
    Column as Column,
    SparseData as SparseData,
    Table as Table,
    format_names as format_names,
)
from .training_data import (
    TrainingData as TrainingData,
    read_training_data as read_training_data,
    select_labelled_rows as select_labelled_rows,
)
from .tuned_model import TunedModel as TunedModel
