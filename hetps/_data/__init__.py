"""Samples, and the order in which workers get them."""
