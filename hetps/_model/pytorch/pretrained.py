"""Loads a Hugging Face model without reading its weights, and saves one as its users expect."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hetps._core.errors import InputError, listed
from hetps._core.text import reading
from hetps._formats.hub import load_transformers, optional
from hetps._formats.job import ModelConfig

_TASKS = {  # The class in transformers, and the task in PEFT.
    "causal-lm": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "masked-lm": ("AutoModelForMaskedLM", None),
    "seq2seq-lm": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "sequence-classification": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "image-classification": ("AutoModelForImageClassification", None),
}
_SHARD_BYTES = 256 << 20
_FINDING = (
    "Name a hub model or a folder with config.json and safetensors files, and a model.task that "
    "it has a head for."
)


def load(settings: ModelConfig) -> nn.Module:
    """The model, whose parameters stay mapped from their files, in the dtype that they have there.

    A head that the files lack, or have for other classes, is new.
    """
    name, (kind, peft_task) = settings.pretrained, _TASKS[settings.task or ""]
    transformers, remote = load_transformers(), bool(settings.trust_remote_code)
    auto, what = getattr(transformers, kind), f"model.pretrained, {name}"
    with reading(what, _FINDING):
        stored, _ = transformers.PreTrainedConfig.get_config_dict(name)
        is_known = stored.get("model_type") in transformers.CONFIG_MAPPING
        if "auto_map" in stored and not is_known and not remote:
            raise InputError(
                f"{name} comes with code of its own. If you trust it to run here, set "
                "model.trust_remote_code = true."
            )
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=remote)
        config.num_labels = settings.classes or config.num_labels
        module, found = auto.from_pretrained(
            name,
            config=config,
            dtype="auto",
            use_safetensors=True,
            trust_remote_code=remote,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    _check_loaded(module, found, settings)
    if module.dtype.itemsize == 2:
        _recompute_buffers(module, auto, remote)
    return _with_lora(module, peft_task, settings.lora) if settings.lora else module


def _check_loaded(module: Any, found: Mapping[str, Any], settings: ModelConfig) -> None:
    def is_needed(key: str) -> bool:
        in_head = not key.startswith(f"{module.base_model_prefix}.") or ".pooler." in key
        return not (in_head and settings.classifies)

    cure = "Download or save it again, and check that model.task is one that it was trained for."
    for key, stored, wanted in sorted(found["mismatched_keys"]):
        if is_needed(key):
            raise InputError(
                f"model.pretrained: {key} in {settings.pretrained} has the shape {tuple(stored)}, "
                f"but its config.json needs {tuple(wanted)}. {cure}"
            )
    if missing := sorted(filter(is_needed, found["missing_keys"])):
        raise InputError(f"model.pretrained: {settings.pretrained} lacks {listed(missing)}. {cure}")


def _recompute_buffers(module: Any, auto: Any, remote: bool) -> None:
    """Buffers that are in no file were computed in the files' 16 bits. These are in float32."""

    def on_meta(layer: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(on_meta), torch.random.fork_rng([]):
        skeleton = auto.from_config(module.config, dtype=torch.float32, trust_remote_code=remote)
    for ours, theirs in zip(module.modules(), skeleton.modules(), strict=True):
        for name in ours._non_persistent_buffers_set:
            ours._buffers[name] = theirs._buffers[name]


def _with_lora(module: Any, task: str | None, keys: Mapping[str, Any]) -> nn.Module:
    peft = optional("peft", "model.lora")
    heads = {"modules_to_save": ["classifier"]} if "Image" in type(module).__name__ else {}
    try:
        config = peft.LoraConfig(**{"task_type": task, **heads, **keys})
        adapted: nn.Module = peft.get_peft_model(module, config)
    except (TypeError, ValueError) as error:
        raise InputError(f"model.lora takes the keys of peft.LoraConfig: {error}") from None
    return adapted


def _is_of(module: nn.Module, package: str, kind: str) -> bool:
    return package in sys.modules and isinstance(module, getattr(sys.modules[package], kind))


def has_adapters(module: nn.Module) -> bool:
    return _is_of(module, "peft", "PeftModel")


def is_hugging_face(module: nn.Module) -> bool:
    return has_adapters(module) or _is_of(module, "transformers", "PreTrainedModel")


def _configs(module: nn.Module) -> list[Any]:
    """An encoder and a decoder may each have a copy."""
    if "transformers" not in sys.modules:
        return []
    found = (vars(part).get("config") for part in module.modules())
    kind = sys.modules["transformers"].PretrainedConfig
    return list({id(each): each for each in found if isinstance(each, kind)}.values())


def set_for_training(module: nn.Module) -> list[Any]:
    """Turns off the cache of keys and values, which only generation needs. Returns its configs."""
    caching = [config for config in _configs(module) if getattr(config, "use_cache", False)]
    for config in caching:
        config.use_cache = False
    return caching


def set_padding(module: nn.Module, token: int) -> None:
    """A causal model that classifies needs it, to find each sequence's last token."""
    for config in _configs(module):
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = token


def longest_sequence(module: nn.Module) -> int | None:
    """The most tokens that a model has positions for, if it says."""
    limit = next((getattr(c, "max_position_embeddings", None) for c in _configs(module)), None)
    tables = (part for name, part in module.named_modules() if name.endswith("position_embeddings"))
    padding = next((getattr(table, "padding_idx", None) for table in tables), None)
    # RoBERTa numbers its positions from after that of the padding.
    return limit - (0 if padding is None else padding + 1) if limit and limit > 0 else None


@contextmanager
def _with_cache(configs: Sequence[Any]) -> Iterator[None]:
    for config in configs:
        config.use_cache = True
    try:
        yield
    finally:
        for config in configs:
            config.use_cache = False


def save(module: Any, folder: Path, classes: Sequence[str], caching: Sequence[Any]) -> None:
    """Writes what `from_pretrained` loads: the whole model, or only its adapters."""
    load_transformers()
    if classes and len(classes) == getattr(module.config, "num_labels", None):
        module.config.id2label = dict(enumerate(classes))
        module.config.label2id = {name: number for number, name in enumerate(classes)}
    with _with_cache(caching):
        sharding = {} if has_adapters(module) else {"max_shard_size": _SHARD_BYTES}
        module.save_pretrained(folder, **sharding)
