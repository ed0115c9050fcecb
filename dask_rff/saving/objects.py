"""Objects as trees of plain values and arrays, in which every object is a node with a "kind"."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator

from dask_rff.utils.arrays import Array, dense
from dask_rff.utils.saved import CLASSES, saved_as, saved_fields, written_fields

Node: TypeAlias = dict[str, Any]

saved_as("FrozenEstimator")(FrozenEstimator)

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# The lengths of the buffers into which the states of MT19937 and Philox hold a position.
_MT19937_WORDS = 624
_PHILOX_WORDS = 4
# NumPy pads every text of an array to the longest.
_MAX_TEXT_ARRAY_CHARACTERS = 2**25


def describe(value: Any) -> Any:
    """Return the tree of a value. An object that occurs again is referred to by its "id"."""
    kinds = {cls: kind for kind, cls in CLASSES.items()}
    # The objects are kept too, so that no other object takes their identity.
    seen: dict[int, tuple[int, Node, object]] = {}

    def tree_of(value: Any) -> Any:
        if type(value) in kinds:
            return node_of(value)
        if isinstance(value, dict):
            # As pairs, since the order of a JSON object's keys is not to be relied on.
            return {"kind": "dict", "items": [[key, tree_of(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return tuple(map(tree_of, value))
        if isinstance(value, list | range):
            return list(map(tree_of, value))
        if isinstance(value, np.random.RandomState):
            return {"kind": "RandomState", "state": tree_of(value.get_state(legacy=False))}
        if isinstance(value, np.random.Generator):
            return {"kind": "Generator", "state": tree_of(value.bit_generator.state)}
        if hasattr(value, "shape") and not isinstance(value, np.generic):
            return _describe_array(dense(value) if scipy.sparse.issparse(value) else value)
        return value

    def node_of(obj: Any) -> Node:
        if id(obj) in seen:
            number, node, _ = seen[id(obj)]
            node["id"] = number
            return {"kind": "same", "as": number}
        node = {"kind": kinds[type(obj)]}
        seen[id(obj)] = len(seen), node, obj
        node["fields"] = {
            name: tree_of(getattr(obj, attribute))
            for name, attribute in written_fields(type(obj)).items()
            if hasattr(obj, attribute)
        }
        if isinstance(obj, BaseEstimator):
            params = obj.get_params(deep=False)
            if "device" in params:
                # A torch.device means what its name does.
                params["device"] = str(params["device"])
            node["params"] = {name: tree_of(param) for name, param in params.items()}
        return node

    return tree_of(value)


def restore(tree: Any, check: Callable[[Any], None]) -> Any:
    """Return the value of a tree. Each object is checked after the objects inside it."""
    numbered = {node["id"]: node for node in _object_nodes(tree) if "id" in node}
    built: dict[int, Any] = {}

    def value_of(tree: Any) -> Any:
        if isinstance(tree, list | tuple):
            return type(tree)(map(value_of, tree))
        if not isinstance(tree, dict):
            return tree
        node = numbered[tree["as"]] if tree["kind"] == "same" else tree
        if id(node) not in built:
            built[id(node)] = _restore_node(node, value_of)
            check(built[id(node)])
        return built[id(node)]

    return value_of(tree)


def _object_nodes(tree: Any) -> Iterator[Node]:
    if isinstance(tree, dict) and "fields" in tree:
        yield tree
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, dict | list | tuple):
            yield from _object_nodes(item)


def _restore_node(node: Node, value_of: Callable[[Any], Any]) -> Any:
    kind = node["kind"]
    if kind in CLASSES:
        return _restore_object(CLASSES[kind], node, value_of)
    if kind == "dict":
        return {key: value_of(item) for key, item in node["items"]}
    if kind == "masked":
        data = value_of(node["data"])
        if data.shape != node["mask"].shape or node["mask"].dtype != bool:
            raise ValueError("a masked array and its mask do not match")
        return np.ma.masked_array(data, node["mask"])
    if kind == "objects":
        return np.array(node["items"], dtype=object)
    if kind == "text":
        return _restore_text(node["items"])
    if kind in ("RandomState", "Generator"):
        return _restore_generator(kind, value_of(node["state"]))
    raise ValueError(f"it holds a {kind!r}, which neither this release nor an import declares")


def _describe_array(value: Any) -> Any:
    if np.ma.isMaskedArray(value):
        data = value.filled(0) if value.dtype != object else value.data
        return {"kind": "masked", "data": _describe_array(data), "mask": np.ma.getmaskarray(value)}
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array
    return {"kind": "text" if array.dtype.kind in "US" else "objects", "items": array.tolist()}


def _restore_text(items: list[Any]) -> Array:
    texts = np.array(items, dtype=object)
    if texts.size * max(map(len, texts.flat), default=0) > _MAX_TEXT_ARRAY_CHARACTERS:
        raise ValueError(f"an array of text has over {_MAX_TEXT_ARRAY_CHARACTERS:,} characters")
    return np.array(items)


def _restore_object(cls: Any, node: Node, value_of: Callable[[Any], Any]) -> Any:
    fields, stored = saved_fields(cls), node["fields"]
    if not issubclass(cls, BaseEstimator):
        return cls(*(value_of(stored[name]) for name in fields))
    estimator = cls(**{name: value_of(param) for name, param in node["params"].items()})
    for name, attribute in fields.items():
        if name in stored:
            setattr(estimator, attribute, value_of(stored[name]))
    return estimator


def _restore_generator(kind: str, state: dict[str, Any]) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError(f"it names the unknown generator {state['bit_generator']!r}")
    # NumPy would read its buffers at any position.
    is_inside = (
        0 <= state["state"].get("pos", 0) <= _MT19937_WORDS
        and 0 <= state.get("buffer_pos", 0) <= _PHILOX_WORDS
    )
    if not is_inside:
        raise ValueError("the state of a random generator is out of range")
    bits = getattr(np.random, state["bit_generator"])()
    if kind == "Generator":
        bits.state = state
        return np.random.Generator(bits)
    legacy = np.random.RandomState(bits)
    legacy.set_state(state)
    return legacy
