"""Checks what a run recorded against its staleness bounds, and recomputes its weights.

The *record* is the run's log of which updates each minibatch saw, and which each server added. A
`History` is one attempt's part of it. Each check gives a `Finding`. A *replay* runs every minibatch
again in one process, on the weights that the record names.
"""
