"""The version of hetps."""

__version__ = "0.1.0"
