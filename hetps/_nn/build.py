"""The model that a job names, and its starting weights."""

from importlib.util import find_spec
from typing import Any

from safetensors import SafetensorError, safe_open

from hetps._devices import Array, dtype_named
from hetps._errors import InputError
from hetps._job import spec
from hetps._layout import Block, Parameter
from hetps._nn.mlp import Mlp
from hetps._nn.model import Model


def build_model(settings: spec.Model, seed: int) -> Model:
    if settings.torch is None:
        return Mlp(settings.sizes or (), settings.dtype, seed)
    if find_spec("torch") is None:
        raise InputError("model.torch needs PyTorch; install it with: pip install torch")
    from hetps._nn.pytorch import TorchModel

    return TorchModel(settings.torch, settings.dtype, seed)


def starting_weights(model: Model, init: str | None, block: Block) -> Array:
    if init is None:
        return block.flatten({p.name: model.initial(p) for p in block.parameters})
    with _open(init) as file:
        return block.flatten({p.name: _tensor(file, p, init) for p in block.parameters})


def check_init(model: Model, init: str) -> None:
    """Refuses a file of starting weights that is not for this model."""
    with _open(init) as file:
        held, needed = set(file.keys()), {p.name for p in model.parameters}
        if held != needed:
            problem = "lacks" if needed - held else "has the unknown"
            raise InputError(
                f"model.init: {init} {problem} {', '.join(sorted(needed - held or held - needed))}."
                f" The model's parameters are {', '.join(p.name for p in model.parameters)}."
            )
        for parameter in model.parameters:
            _tensor(file, parameter, init)


def _open(path: str) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (OSError, SafetensorError) as error:
        raise InputError(f"model.init: cannot read {path} as a safetensors file: {error}") from None


def _tensor(file: Any, parameter: Parameter, path: str) -> Array:
    stored = file.get_slice(parameter.name)
    shape, kind = tuple(stored.get_shape()), stored.get_dtype()
    if shape != parameter.shape or kind not in ("F64", "F32", "F16", "BF16"):
        raise InputError(
            f"model.init: {parameter.name} in {path} is {kind} with shape {shape}, but the model "
            f"needs floats with shape {parameter.shape}."
        )
    if kind == "BF16":
        dtype_named("bfloat16")  # Makes the name known to NumPy.
    tensor: Array = file.get_tensor(parameter.name)
    return tensor
