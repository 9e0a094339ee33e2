"""The only importer of MLflow: training runs, registered versions, and finding a version and its files by name."""
