"""In a checkout, `python -m benchmarks` is short for `python -m fused_norm.benchmarks`."""

import fused_norm.benchmarks

__path__ = fused_norm.benchmarks.__path__
