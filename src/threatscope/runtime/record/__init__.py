"""What a model's record says, wherever it is kept: `entries` defines the hash chain, and `history` reads it.

A lane needs this much to check a shipped model. Keeping and extending the record is the work of `release.audit_log`.
"""
