"""Scans, labels and data sets on disk."""
