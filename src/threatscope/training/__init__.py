"""Training, on Ultralytics' networks and losses. It needs neither DVC nor MLflow."""
