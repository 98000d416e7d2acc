from .management import (
    copy_nested_study as copy_nested_study,
    delete_nested_study as delete_nested_study,
    evaluation_study as evaluation_study,
    inner_study as inner_study,
)
from .objective import (
    InnerSearch as InnerSearch,
    SamplerFactory as SamplerFactory,
    copy_best_inner_trial as copy_best_inner_trial,
    get_fixed_params as get_fixed_params,
    get_outer_value as get_outer_value,
    make_replay_trial as make_replay_trial,
    nested as nested,
    suggest_constant as suggest_constant,
)
from .recorder import InnerStudyRecorder as InnerStudyRecorder
