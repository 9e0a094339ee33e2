"""The only importer of MLflow: runs, versions, and the record of promotions."""
