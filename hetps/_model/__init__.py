"""Models and their stages, the loss, and optimizers. Nothing here owns weights."""
