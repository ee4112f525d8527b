"""A staleness bound D that is 0 at first, and then follows the usual gap between the workers.

hetps train job.toml --set sync.D=4 --set sync.policy=examples/dynamic_bound.py:make
"""

WARM_UP_WAVES, MOST = 5, 4


class DynamicBound:
    def __init__(self):
        self.usual_gap = 0.0

    def __call__(self, clocks):
        self.usual_gap += 0.2 * (max(clocks) - min(clocks) - self.usual_gap)
        return 0 if min(clocks) < WARM_UP_WAVES else min(MOST, round(self.usual_gap + 0.5))

    def state_dict(self):
        return {"usual_gap": self.usual_gap}

    def load_state_dict(self, state):
        self.usual_gap = state["usual_gap"]


def make():
    return DynamicBound()
