"""Builds the model that a job names, and loads its starting weights."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from hetps._core.devices import Array, dtype_named
from hetps._core.errors import InputError, listed
from hetps._core.text import GZIP, reading
from hetps._formats.job import ModelConfig
from hetps._formats.tensorfile import TensorFile
from hetps._model.built_in.architectures import ARCHITECTURES
from hetps._model.built_in.model import BuiltInModel
from hetps._model.interface import Model, ModelContext
from hetps._model.layout import Parameter

_KINDS = {"f": ("floats", ("F64", "F32", "F16", "BF16")), "c": ("complex numbers", ("C",))}
_CONVERT = "hetps unpickles nothing, so save its tensors with safetensors.torch.save_file."
_MISTAKEN_FILES = {
    GZIP: "It is gzipped; unpack it, so that each rank can read its own part.",
    b"PK\3\4": f"It is an archive, as from torch.save; {_CONVERT}",
    b"\x80\2": f"It is a pickle; {_CONVERT}",
    b"version ": "It is a pointer of Git LFS; run `git lfs pull`.",
}


def build_model(
    settings: ModelConfig,
    seed: int,
    example: Sequence[Array],
    targets: Array | None = None,
    context: ModelContext = ModelContext(),  # noqa: B008
    findings: str = "",
) -> Model:
    """Builds the model. `example` and `targets` are those of three samples.

    A built-in model needs only the inputs' shape. `findings` are another rank's.
    """
    model: Model
    if not settings.is_pytorch:
        if context.structure.spec:
            raise InputError(
                "a built-in model needs one input and one class number in each sample."
            )
        layers = ARCHITECTURES[settings.name or "mlp"](settings, example[0].shape[1:])
        model = BuiltInModel(layers, example, settings.wide, seed)
    elif find_spec("torch") is None:
        key = "model.torch" if settings.torch else "model.pretrained"
        raise InputError(f"{key} needs PyTorch; install it with: pip install torch")
    else:
        from hetps._model.pytorch.model import TorchModel

        assert targets is not None
        model = TorchModel(settings, seed, example, targets, context, findings)
    model.half_dtype = dtype_named(settings.half_dtype) if settings.half_dtype else None
    return model


def import_ahead(settings: ModelConfig) -> None:
    """Imports and downloads what `build_model` will need. That reports whatever is missing."""
    with suppress(ImportError, InputError):
        for name in ["hetps._model.pytorch.model", "torch._dynamo"] * settings.is_pytorch:
            import_module(name)
        if settings.pretrained:
            import_module("hetps._model.pytorch.pretrained").load(settings)


def starting_values(
    model: Model, init: str | None, parameters: Iterable[Parameter]
) -> Iterator[tuple[str, Array]]:
    """Yields each parameter's name and starting value, from the file `init` or the seed.

    An array may be the model's own, so copy it before changing it.
    """
    if init is None:
        yield from ((each.name, model.initial(each)) for each in parameters)
        return
    file = _open(init)
    stored = {name: key for key, name in _model_names(model, file).items()}
    for each in parameters:
        key = stored.get(each.name)
        yield each.name, _tensor(file, key, each, init) if key else model.initial(each)


def check_init(model: Model, init: str) -> None:
    """Raises `InputError` if the file of starting weights does not fit the model."""
    saved = [each for each in (*model.parameters, *model.state) if each.name not in model.unsaved]
    names = _model_names(model, file := _open(init))
    held = {*names.values()}
    # Older checkpoints have no count of batches, and PyTorch loads them too.
    needed = [each.name for each in saved if not each.name.endswith("num_batches_tracked")]
    missing, unknown = [n for n in needed if n not in held], sorted(file.keys() - names.keys())
    if missing or unknown:
        raise InputError(
            f"model.init: {init} {'lacks' if missing else 'has the unknown'} "
            f"{listed(missing or unknown)}. The model's are {listed([p.name for p in saved])}."
        )
    for _ in starting_values(model, init, saved):
        pass  # Reading each one checks its shape and type.


def _model_names(model: Model, keys: Collection[str]) -> dict[str, str]:
    """Maps each of a file's keys that the model knows to the model's name for it.

    torch.compile adds `_orig_mod` to the names wherever it wraps a module, and DDP adds `module`
    before all of them. A model may have a child of that name too.
    """

    def uncompiled(name: str) -> str:
        return ".".join(part for part in name.split(".") if part != "_orig_mod")

    own = model.for_saving({each.name: each.name for each in (*model.parameters, *model.state)})
    plain = {key: uncompiled(key) for key in keys}
    matches = []
    for prefix in ("", "module."):
        known = {prefix + uncompiled(key): name for key, name in own.items()}
        matches.append({key: known[name] for key, name in plain.items() if name in known})
    return max(matches, key=len)


def _open(path: str) -> TensorFile:
    what = f"model.init, {path}, as a safetensors file"
    with reading(what, "Paths are relative to the job file."), Path(path).open("rb") as file:
        start = file.read(8)
    advice = (text for mark, text in _MISTAKEN_FILES.items() if start.startswith(mark))
    with reading(what, next(advice, "Save or download it again.")):
        return TensorFile(path)


def _tensor(file: TensorFile, name: str, parameter: Parameter, path: str) -> Array:
    shape, kind = file.shape(name), file.dtype(name)
    wanted, usable = _KINDS.get(parameter.dtype.kind, ("integers", ("I", "U", "BOOL")))
    if shape != parameter.shape or not kind.startswith(usable):
        raise InputError(
            f"model.init: {name} in {path} is {kind} with shape {shape}, but the model "
            f"needs {wanted} with shape {parameter.shape}."
        )
    if kind == "BF16":
        dtype_named("bfloat16")  # Makes the name known to NumPy.
    return file[name]
