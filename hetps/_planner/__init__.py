"""Finds the best job for a cluster.

    groupings x styles --fit--> cuts and batches --estimate--> ranking --simulate--> the plan

Formulas rank thousands of candidates, and the simulator decides among the best few.
"""
