"""Score Parquet files of cases on Ray Data.

python examples/score_on_ray.py MODEL CASES SCORES [COLUMN TO KEEP ...]
"""

import sys

import torchbp as tb

try:
    import ray.data
except ImportError:
    sys.exit('This needs Ray Data. In the clone, install the extra: pip install ".[ray]"')
if len(sys.argv) < 4:
    sys.exit(__doc__)

model, source, destination, *keep = sys.argv[1:]
scorer = tb.BatchScorer(tb.load(model), keep=keep)
cases = ray.data.read_parquet(source)
cases.map_batches(scorer, batch_format="pyarrow", batch_size=100_000).write_parquet(destination)
