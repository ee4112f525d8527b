"""Keeps the workers' weights in step: the staleness rule, the parameter server and the sync modes.

An *update* is what one minibatch adds to the weights. A *wave* is the consecutive minibatches whose
updates a worker sends in one *push*. A *pull* fetches a *snapshot* of the global weights, and a
*version* is a snapshot plus the worker's own later updates. All of this happens per *block*: whole
parameters in one flat buffer, which no worker cuts apart. A *round* is minibatch number p of every
worker. In the code, `sees[j]` is how many updates of worker j some weights hold. The run is
*quiescent* when every worker has halted and no update is in flight.

    Replica -- Link == pushes, pulls ==> StalenessController -- orders --> ServerShard, ...
       ^         |                                                             |
       +---------+<========================= snapshots ========================+

A `Replica` builds the versions that a worker runs on. Its `Link` leads to servers, or to the other
workers through a process group; the `SyncMode` says which.
"""
