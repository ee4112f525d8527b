"""The execution plan: everything about a run that follows from its job.

Every rank derives the same plan by itself. Its parts are the `RankLayout` (who has what), the
`Attempt` (which minibatches), the `UpdateRule` (the arithmetic) and the `JobCostModel`.
"""
