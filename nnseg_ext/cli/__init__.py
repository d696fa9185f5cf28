"""The nnseg command."""
