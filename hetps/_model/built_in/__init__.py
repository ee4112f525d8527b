"""The built-in models (MLP, VGG and ResNet), which run on NumPy or CuPy without PyTorch.

Each layer is a `Module` with a hand-written backward pass. Names, shapes and arithmetic are
PyTorch's, so the weights load into the equivalent PyTorch model. A `Shape` is that of one sample,
without the batch axis.
"""
