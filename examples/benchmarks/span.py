"""Bounds the parallel speedup of a search by the work-span model, from a run on one thread.

The work is the total time. The span is the time if every `parallel_map` took as long as its slowest
item. A greedy scheduler on p cores needs between max(work / p, span) and (work - span) / p + span.
"""

import sys
import time
import warnings

from common import load_scaled_dataset, make_parser, make_sklearn_svm, measure_seconds

from optuna_nrga import NRGASearchCV
from optuna_nrga._utils import parallel_map

CORE_COUNT = 16


class SpanProfiler:
    """A serial replacement for `parallel_map` that records the time that parallelism would save."""

    def __init__(self):
        # One entry for the top level, and one for each running item of a nested map.
        self.saved_seconds = [0.0]

    def map_items(self, function, items):
        results = []
        durations = []
        spans = []
        for item in items:
            self.saved_seconds.append(0.0)
            start = time.perf_counter()
            results.append(function(item))
            durations.append(time.perf_counter() - start)
            spans.append(durations[-1] - self.saved_seconds.pop())
        self.saved_seconds[-1] += sum(durations) - max(spans, default=0.0)
        return results


def patch_parallel_map(replacement):
    """Patch every loaded module. Modules that load later import the patched name."""
    original = parallel_map
    for name, module in list(sys.modules.items()):
        if name.startswith("optuna_nrga") and vars(module).get("parallel_map") is original:
            module.parallel_map = replacement


def main():
    args = make_parser(__doc__, ["phoneme", "magic", "letter", "usps", "shuttle"]).parse_args()
    warnings.simplefilter("ignore")
    profiler = SpanProfiler()
    patch_parallel_map(profiler.map_items)
    for name in args.sets:
        profiler.saved_seconds = [0.0]
        search = NRGASearchCV(make_sklearn_svm(name), random_state=0, n_jobs=1)
        total_seconds = measure_seconds(search.fit, *load_scaled_dataset(args.data, name))
        span = total_seconds - profiler.saved_seconds[0]
        min_speedup = total_seconds / ((total_seconds - span) / CORE_COUNT + span)
        max_speedup = total_seconds / max(total_seconds / CORE_COUNT, span)
        print(
            f"{name}: work {total_seconds:.1f} s, span {span:.2f} s, "
            f"speedup {min_speedup:.1f} to {max_speedup:.1f}"
        )


if __name__ == "__main__":
    main()
