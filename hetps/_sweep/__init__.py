"""Sweeps: many runs of a job with different settings, in one resumable folder with one report.

An *axis* is a job key with the values to try. A *point* is one value from each axis, and so one
run. `grid` lists the points, `sweep` keeps the folder and runs them, and `results` sums them up.
"""
