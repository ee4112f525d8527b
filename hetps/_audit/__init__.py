"""Checks what a run recorded against its bounds, and recomputes it."""
