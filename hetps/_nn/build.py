"""The model that a job names, and its starting weights."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import safe_open

from hetps._devices import Array, dtype_named
from hetps._errors import InputError, listed
from hetps._job import spec
from hetps._layout import Parameter
from hetps._nn.architectures import ARCHITECTURES
from hetps._nn.built_in import BuiltIn
from hetps._nn.model import Model
from hetps._text import GZIP, reading

_CONVERT = "hetps unpickles nothing, so save its tensors with safetensors.torch.save_file."
_MISTAKEN_FILES = {
    GZIP: "It is gzipped; unpack it, so that each rank can read its own part.",
    b"PK\3\4": f"It is an archive, as from torch.save; {_CONVERT}",
    b"\x80\2": f"It is a pickle; {_CONVERT}",
    b"version ": "It is a pointer of Git LFS; run `git lfs pull`.",
}


def build_model(settings: spec.Model, seed: int, example: Sequence[Array]) -> Model:
    """`example` has the shapes and dtypes of a few samples' inputs."""
    model = _build(settings, seed, example)
    model.narrow = dtype_named(settings.narrow) if settings.narrow else None
    return model


def _build(settings: spec.Model, seed: int, example: Sequence[Array]) -> Model:
    if settings.torch is None:
        layers = ARCHITECTURES[settings.name or "mlp"](settings, example[0].shape[1:])
        return BuiltIn(layers, example, settings.wide, seed)
    if find_spec("torch") is None:
        raise InputError("model.torch needs PyTorch; install it with: pip install torch")
    from hetps._nn.pytorch.model import TorchModel

    return TorchModel(settings, seed, example)


def starting_values(
    model: Model, init: str | None, parameters: Iterable[Parameter]
) -> Iterator[tuple[str, Array]]:
    """Of parameters or pieces of state, by name. They may be the model's own arrays."""
    if init is None:
        yield from ((each.name, model.initial(each)) for each in parameters)
        return
    with _open(init) as file:
        held = set(file.keys()) - model.unsaved
        for each in parameters:
            name = next((n for n in _names(model, each) if n in held), None)
            yield each.name, _tensor(file, name, each, init) if name else model.initial(each)


def check_init(model: Model, init: str) -> None:
    """Refuses a file of starting weights that is not for this model."""
    saved = [each for each in (*model.parameters, *model.state) if each.name not in model.unsaved]
    with _open(init) as file:
        held = set(file.keys())
        # Older checkpoints have no count of batches, and PyTorch loads them too.
        needed = [each for each in saved if not each.name.endswith("num_batches_tracked")]
        missing = [each.name for each in needed if held.isdisjoint(_names(model, each))]
        unknown = sorted(held - {each.name for each in saved} - model.aliases.keys())
    if missing or unknown:
        raise InputError(
            f"model.init: {init} {'lacks' if missing else 'has the unknown'} "
            f"{listed(missing or unknown)}. The model's are {listed([p.name for p in saved])}."
        )
    for _ in starting_values(model, init, saved):
        pass  # Reading each one checks its shape and type.


def _names(model: Model, parameter: Parameter) -> list[str]:
    return [parameter.name, *(a for a, name in model.aliases.items() if name == parameter.name)]


def _open(path: str) -> Any:
    what = f"model.init, {path}, as a safetensors file"
    with reading(what, "Paths are relative to the job file."), Path(path).open("rb") as file:
        start = file.read(8)
    advice = (text for mark, text in _MISTAKEN_FILES.items() if start.startswith(mark))
    with reading(what, next(advice, "Save or download it again.")):
        return safe_open(path, framework="numpy")


def _tensor(file: Any, name: str, parameter: Parameter, path: str) -> Array:
    stored, floats = file.get_slice(name), parameter.dtype.kind == "f"
    shape, kind = tuple(stored.get_shape()), stored.get_dtype()
    usable = ("F64", "F32", "F16", "BF16") if floats else ("I", "U", "BOOL")
    if shape != parameter.shape or not kind.startswith(usable):
        raise InputError(
            f"model.init: {name} in {path} is {kind} with shape {shape}, but the model "
            f"needs {'floats' if floats else 'integers'} with shape {parameter.shape}."
        )
    if kind == "BF16":
        dtype_named("bfloat16")  # Makes the name known to NumPy.
    tensor: Array = file.get_tensor(name)
    return tensor
