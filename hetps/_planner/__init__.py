"""Finds the fastest job for a model on a cluster.

    groupings x settings --fit--> cuts and batches --estimate--> ranking --simulate--> the plan

A *grouping* divides the devices into workers. *Settings* are a schedule with its Nm, micro-batches
and recomputation. A *fit* is one worker's order of devices, cuts and batch size. A *candidate* has
a fit for every worker, and a placement of the servers. Formulas rank thousands of candidates, and
the simulator decides among the best few. `profiler` measures the cluster file that they all read.
"""
