"""The probabilistic atlas and its placement on a patient."""
