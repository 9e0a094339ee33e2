"""One module for each stage of dvc.yaml, and for `trial`, the stage of a study.

Each offers `run(project, params, target)`, where `target` is the dataset or the model. `SETTINGS` names the classes of
the settings that `run` reads. The stage's fingerprint covers all the code that can be reached from those two.
"""
