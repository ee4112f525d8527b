"""Pipeline parallelism: schedules, their checker, and the loop that runs one on a stage.

A *worker* is a pipeline of *stages*. The model is cut into *parts*, and the parts that one stage
runs are its *chunks*; most schedules give each stage one. An *action* is a forward pass, a backward
pass or an update. A *schedule* gives each stage its actions in order.

    schedules/  -->  Schedule  -->  queues of Actions  -->  StageLoop     (runs them)
                                                       -->  timetable     (proves and draws them)

Both of those ask `StageProgress` whether an action is ready. Nothing here knows of weights.
"""
