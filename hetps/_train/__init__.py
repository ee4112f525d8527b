"""A training run: each rank's role, the stage loop, and the chief that watches over them."""
