"""Runs a user's `torch.nn.Module` as a pipeline.

`units` turns the module into a list of *units*, each of which reads and writes named values and is
one layer to the rest of hetps. `stage` runs a part of that list, and `model` is what the runtime
sees. `probe` and `reference` make sure that the stages train as the module itself would.

A value crosses a cut if a later unit reads it. So does a tied weight: the first layer that uses it
owns it, and its gradients from later stages flow back like those of an activation.
"""
