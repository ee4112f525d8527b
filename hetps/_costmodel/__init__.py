"""Devices and links as a cluster file describes them, and what a job would cost on them."""
