"""The audit log of promotions, which users know as a model's record."""
