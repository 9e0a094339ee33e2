"""Deduplication: finds near-duplicates and frames of one video, which must stay in one split. Start at `dedup.py`."""
