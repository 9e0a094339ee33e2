"""Training: from a dataset and a recipe to weights. It needs neither DVC nor MLflow."""
