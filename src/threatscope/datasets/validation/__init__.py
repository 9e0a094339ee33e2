"""Validates datasets: the built-in rules, their run through Great Expectations, and advice on each finding."""
