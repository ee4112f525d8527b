"""Saves and restores all that a run needs to go on, even on other workers or with other cuts.

A `TrainState` holds one rank's optimizers, buffers, hooks and old weight versions. It travels as a
`LocalStateDict`, which is laid out by block. On the disk it is a `FullStateDict`, which is laid out
by parameter name. The `AsyncCheckpointer` on rank 0 turns the one into the other, and writes it to
the `CheckpointStore`.
"""
