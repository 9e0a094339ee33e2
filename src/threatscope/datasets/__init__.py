"""Datasets: reading, checking, splitting, sampling and filtering. No torch."""
