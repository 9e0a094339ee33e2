"""Training on the Ultralytics engine. It needs neither DVC nor MLflow."""
