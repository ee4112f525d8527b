"""The job file: its keys, reading it, and filling in and checking it."""
