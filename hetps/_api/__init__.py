"""The public entry points for training from Python: `train` and `ParameterServer`."""
