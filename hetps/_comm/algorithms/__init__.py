"""What each collective means, and the algorithms for it, as data. Nothing here communicates.

An array is divided into numbered *chunks*. A *collective* says which chunks each rank has at the
start, and which it wants at the end. An *algorithm* is a function from a *team* (the ranks, their
hosts and the root) to one rank's *plan*: a list of *steps*, each of which sends, receives or
reduces some chunks. `checker` proves plans correct, and `backends.executor` runs them.
"""
