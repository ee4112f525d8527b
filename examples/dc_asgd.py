"""Delay-compensated SGD (Zheng et al., 2017). Run it with plain SGD:

hetps train job.toml --set sync.mode=asp --set optimizer.custom=examples/dc_asgd.py:make
"""

LAMBDA = 0.04


def make():
    def correct(update):
        """Estimates the gradient at the current weights, taking g * g for the Hessian."""
        gradient = update.step / -update.lr if update.lr else update.step
        drift = update.weights - update.stale_weights
        return -update.lr * (gradient + LAMBDA * gradient * gradient * drift)

    return correct
