"""Network architectures and their starting weights."""
