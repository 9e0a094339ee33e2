"""The gate decides from test results whether a model may go into service. Start at `gate.run_gate`."""
