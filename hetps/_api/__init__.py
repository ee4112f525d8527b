"""Whole tasks: prepare a job, run it, audit it, and serve a user's own loop."""
