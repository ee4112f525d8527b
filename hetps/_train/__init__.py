"""Puts a training run together: each rank's role, the coordinator, checkpoints and the folder.

`job_file` reads a job, and `prepare` checks it against its model and data and makes the
`ExecutionPlan`. Every rank then calls `run_rank`, over MPI or within a simulation. A rank is either
a *stage* of a worker's pipeline or a parameter *server*. Rank 0 is also the *coordinator*, which
evaluates the model, saves checkpoints and writes the run's folder.

An *attempt* is the part of a run from its start, or from a resume, until it next stops. A worker's
*limit* is the last minibatch that the coordinator lets it run for now. The run is *quiescent* when
all workers have reached their limits, and no update is in flight.
"""
