"""A lane's folder: a model on a machine with no registry, which gets its champions as files.

`shipment` is that file. `state` says what the folder holds, `installing` and `rollback` change it through `writing`,
and `status` reports on it. `resolver` lets `Detector.load` and a running server follow it.
"""
