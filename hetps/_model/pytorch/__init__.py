"""A user's `torch.nn.Module` as a model.

`units` turns it into a list of steps on named values, `stage` runs a part of that list, and `model`
is what the runtime sees. A value crosses a cut if a later step reads it. So does a tied weight: the
first layer that uses it owns it, and its gradients from later stages flow back like any other.
"""
