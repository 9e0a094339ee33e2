"""The decision log: a line of JSON for each answer that `serve` or `scan --watch` has given."""
