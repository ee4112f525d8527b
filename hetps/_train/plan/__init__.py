"""The execution plan: everything about a run that follows from its job.

Every rank derives the same plan by itself. Its parts are the `RankLayout` (who has what), the
`Attempt` (which minibatches), the `UpdateRule` (the arithmetic) and the `JobCostModel`.

A worker cuts the model into *parts*, which are runs of layers. A *chunk* is a part as one rank
holds it; most schedules give each stage one. The ranks of a split stage are its *members*.
"""
