"""Measures a job's layers and links on its real ranks, and describes them as a cluster.

A *profile* has each layer's times and saved bytes on one kind of device, at a few batch sizes.
"""
