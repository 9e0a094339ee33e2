"""A metric of your own, with a floor in the gate. Copy this file into a project's parts/ folder, and write:

evaluate:
  metrics:
    small_threats: {path: "parts.metric:small_threats_caught", arguments: {longest_side: 40}}
gate:
  floors:
    metrics: {small_threats: 0.8}
"""

import polars as pl


def small_threats_caught(images, truth, predictions, longest_side=32):
    """Return the share of small threats that a screener gets to see, through an alarm or a review.

    The three arguments are Polars tables, whose columns docs/extending.md lists. For a floor, a metric must run from
    0 to 1, and fall when the model errs. Without any small threat this returns None, which never passes.
    """
    side = pl.max_horizontal(pl.col("x2") - pl.col("x1"), pl.col("y2") - pl.col("y1"))
    small_threats = truth.filter(side <= longest_side)
    return (small_threats["decision"] != "clear").mean()
