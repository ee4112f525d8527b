"""Sweeps: many runs of a job, in one folder that can be taken up again, and one report."""
