"""The benchmarks. Each has a module whose `run` returns its figures, with `met` to say if they reach its target.

A peer is the other program that a benchmark times in the same run. docs/benchmarks.md has the results.
"""

import threatscope  # noqa: F401  It turns the libraries' telemetry off, which must come before they are imported.
