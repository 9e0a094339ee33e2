"""The audit log of promotions and rollbacks, which users know as a model's record.

`runtime.record` defines its entries, and answers questions about them. Here, `record` reads and extends the log, which
is kept in several copies: `folder_copy` and `mlflow_copy` store one each, and `copies` compares them.
"""
