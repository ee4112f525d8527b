"""The global weights and the workers' copies of them, block by block.

    Replica -- Link == pushes, pulls ==> Gate -- orders --> Shard, Shard, ...
       ^         |                                            |
       +---------+<================ snapshots ================+

A `Replica` builds the versions that a worker runs on. Its `Link` leads to servers, or to other
workers. The `Gate` decides what the servers do and when; each `Shard` does it to its elements.
"""
