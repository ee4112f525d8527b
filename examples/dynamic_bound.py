"""A D that follows the workers: strict at the start, and then as loose as their gap has been.

hetps train job.toml --set sync.D=4 --set sync.policy=examples/dynamic_bound.py:make
"""

WARM_UP_WAVES, MOST = 5, 4


def make():
    usual_gap = 0.0

    def choose(clocks):
        nonlocal usual_gap
        usual_gap += 0.2 * (max(clocks) - min(clocks) - usual_gap)
        return 0 if min(clocks) < WARM_UP_WAVES else min(MOST, round(usual_gap + 0.5))

    return choose
