"""Fingerprint, plans and preprocessing."""
