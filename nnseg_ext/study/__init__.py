"""Comparisons of methods, each as one file and one command."""
