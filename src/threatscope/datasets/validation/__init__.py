"""The rules that a dataset must keep, and what to do about each finding."""
