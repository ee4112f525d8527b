"""How a batch nests its arrays in dicts, lists and tuples, as one of PyTorch's pytrees."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

LABELS = "labels"
"""The keyword under which a model that computes its own loss takes its targets."""


class Structure(NamedTuple):
    """Puts a batch's flat inputs back together. By default they are the positional arguments."""

    spec: str = ""
    """Of the pair of the model's arguments and any nested targets, which count among the inputs."""
    is_one_dict: bool = False
    """Whether the whole batch is the model's keywords, so that the model returns its loss."""

    def rebuilt(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The positional arguments, the keywords, and the targets if they are nested."""
        if not self.spec:
            return tuple(leaves), {}, None
        given, *targets = tree_spec(self.spec).unflatten(leaves)
        arguments = () if isinstance(given, dict) else given if type(given) is tuple else (given,)
        return arguments, given if isinstance(given, dict) else {}, next(iter(targets), None)

    @property
    def has_nested_targets(self) -> bool:
        return bool(self.spec) and tree_spec(self.spec).num_children > 1

    def keyword(self, name: str, leaves: Sequence[Any]) -> Any:
        """One of the keywords, or None."""
        return self.rebuilt(leaves)[1].get(name)


FLAT = Structure()


def is_nested(value: Any) -> bool:
    """False for an array, and for a number or a list of them, which stand for one."""
    if isinstance(value, tuple | list):
        return bool(value) and (is_nested(value[0]) or getattr(value[0], "ndim", 0) > 0)
    return isinstance(value, Mapping)


def flattened(tree: Any) -> tuple[list[Any], str]:
    """The leaves of a tree, and its spec. A dict's keys may be in any order."""
    from torch.utils import _pytree

    def plain(node: Any) -> Any:
        if isinstance(node, Mapping):  # A tokenizer's output is no dict.
            return {key: plain(node[key]) for key in sorted(node) if node[key] is not None}
        if isinstance(node, tuple):
            return tuple(map(plain, node))
        return [*map(plain, node)] if is_nested(node) else node

    leaves, spec = _pytree.tree_flatten(
        plain(tree), lambda node: isinstance(node, list) and not is_nested(node)
    )
    return leaves, _pytree.treespec_dumps(spec)


@functools.lru_cache(maxsize=1024)
def tree_spec(text: str) -> Any:
    from torch.utils import _pytree

    return _pytree.treespec_loads(text)
