"""Predicts the time and memory of a job on a cluster, and chooses its cuts and memory plan.

A *topology* is a cluster's devices and links, with a cost model for each kind of device. A
*placement* is where one rank runs. A worker's cuts divide the model into *parts*, numbered from the
first layer on; the parts on one stage are its *chunks*. A *split stage* runs on several devices by
tensor parallelism.

The models build on each other: `DeviceCostModel` for a range of layers on one device,
`PipelineCostModel` for one worker, and `JobCostModel` for a whole job. Most methods take arrays of
layer indices, so that the partitioner gets the costs of all ranges of layers in one call.
"""
