"""Scans files, folders and S3 prefixes, once or as files arrive. `run.py` is the place to start.

`sources` lists what there is to scan, as `Item`s, and `watching` goes on doing so. `run` gives each item to the
detector, and `outputs` writes the results to the tables, copies and review set that were asked for.
"""
