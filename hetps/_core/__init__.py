"""Basics that every other package uses: errors, logging, devices, units, files and processes.

- `devices`: NumPy, CuPy and shape-only arrays behind one interface.
- `errors`, `log`: the exception types and the logger.
- `text`, `durable`: reading users' files, and writing files that survive a crash.
- `processes`, `threads`, `interruption`: the operating system's side of a rank.
- `units`, `ranges`, `seeding`: quantities such as "12 GiB", even splits, and random seeds.

Nothing here knows of MPI, models or jobs.
"""
