"""Splits that leak nothing: the duplicate search, the ledger and the split itself."""
