"""Decides and records which version is in service. It runs no model and no DVC: `pipeline.promotion` does that.

- `gate/` judges a candidate's evaluation against the criteria and the champions.
- `promotion` has the rules of promotion and rollback: what may be entered in the audit log, and when.
- `audit_log/` keeps that log, which users know as a model's record. It alone says what is in service.
- `audit` writes the evidence for one release into a folder, and verifies such a folder.
- `shipping` writes the champion as one file, for a lane that has no registry.
- `lineage/` says which commit, data and parent model a version came from.
- `registry/` speaks to MLflow, and finds a version and its files by name.
"""
