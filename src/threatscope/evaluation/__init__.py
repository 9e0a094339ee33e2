"""Metrics, intervals, operating points, the gate and the report. No torch."""
