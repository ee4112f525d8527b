"""An all-reduce algorithm of your own, which hetps checks when it is registered. Time it with:

hetps bench all_reduce --load examples/own_algorithm.py --impl relay,ring --ranks 3 -e 2M
"""

import hetps
from hetps import Plan, Step


def relay(team):
    """Passes a growing sum from the first rank to the last, and then passes the result back."""
    before, after = team.rank - 1, team.rank + 1
    steps = []
    if after < team.size:
        steps = [Step("send", 0, after), Step("receive", 0, after)]
    if before >= 0:
        steps = [Step("reduce", 0, before), *steps, Step("send", 0, before)]
    return Plan(chunks=1, steps=steps)


hetps.register_algorithm("all_reduce", "relay", relay)
