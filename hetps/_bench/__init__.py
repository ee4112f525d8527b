"""Times collectives side by side, and checks their results."""
