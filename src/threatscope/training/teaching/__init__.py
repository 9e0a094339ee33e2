"""Learning from a model's labels: distillation from a teacher, and unlabelled images."""
