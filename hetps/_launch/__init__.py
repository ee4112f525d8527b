"""Starts a job's ranks, gets them ready, and watches over them while they train.

The *launcher* is the program that starts the ranks, such as `mpiexec` or `srun`. If the user runs
`hetps` without one, that process starts one itself and becomes the *supervisor*. A rank's *role* is
the stage or the parameter server that it runs.

- `launcher`, `slurm`: start ranks on this machine, or write an sbatch script.
- `ranks`, `assignment`: give each rank its role, its device, and its part of the model and data.
- `run`, `failure_detector`: train on those ranks, and end the job if one fails or freezes.
- `streams`, `terminal`: standard output, as a rank sees it from behind a launcher.
"""
