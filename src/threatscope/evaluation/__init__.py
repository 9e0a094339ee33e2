"""Measures a detector on labelled images: metrics, confidence intervals, comparisons and the report.

Start at `result.EvaluationResult`, which matches one model's predictions to the labels. `metrics.compute_metrics`
turns that into `metrics.json`, and `bounded_metrics.BoundedMetrics` into the confidence bounds that the gate uses.

Pd (probability of detection) is the share of threats that are caught. Pfa (probability of false alarm) is the share
of clean images or units that are raised. A unit is what gets one decision, such as a bag with two views. A group is
a set of images that are alike, such as those of one person. A slice is the images that share an attribute's value.
"""
