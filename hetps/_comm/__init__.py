"""Collective algorithms, their executor, their shared-memory forms, and the public calls."""
