"""Datasets, and the order in which workers get their samples.

A *source* holds samples as they are stored, and fetches them by *row*, which is a sample's index.
`dataset` picks the source that a job names and turns its samples into the model's inputs, `sampler`
assigns rows to workers, and `loader` prefetches minibatches.

A *minibatch* is what one worker takes for one step. *Round* p is minibatch p of every worker. Both
are numbered from 1, and on across epochs.
"""
