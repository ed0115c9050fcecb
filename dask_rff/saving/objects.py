"""Converting objects to trees of plain values and arrays, and back. `save` and `load` call this.

A tree nests lists, tuples and nodes. Its leaves are None, booleans, numbers, text, bytes and
numeric arrays. A node is a dictionary whose "kind" says what it stands for:

| Kind | Stands for | Other keys |
|---|---|---|
| A name declared with `@saved_as` | An object | "fields"; "params" for an estimator; "id" |
| "same" | An object that occurs elsewhere in the tree | "as": that node's "id" |
| "dict" | A dictionary | "items": pairs of key and value |
| "text", "objects" | An array of strings, or of Python objects | "items" |
| "masked" | A masked array | "data", "mask" |
| "RandomState", "Generator" | A NumPy random generator | "state" |

Only declared classes are ever built, so loading a tree runs no code that the file chooses.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator

import dask_rff
from dask_rff.saving.checks.base import import_all_checks
from dask_rff.storage.tree import holds_only_leaves
from dask_rff.utils.arrays import Array, dense
from dask_rff.utils.saved import CLASSES, saved_as, saved_fields, written_fields

Node: TypeAlias = dict[str, Any]

# This class of scikit-learn's can wrap a fitted map or encoder, so it is declared here.
saved_as("FrozenEstimator")(FrozenEstimator)

# The only attributes of `numpy.random` that a file may name.
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# The state of MT19937 holds a position in a buffer of this many words.
_MT19937_WORDS = 624
# The same for Philox.
_PHILOX_WORDS = 4
# NumPy pads every string of an array to the longest, so a small file could claim much memory. The
# limit is a heuristic, and amounts to 128 MiB.
_MAX_TEXT_ARRAY_CHARACTERS = 2**25


def to_tree(value: object) -> Any:
    """Return the tree of a value. A value of an unknown type is left as it is."""
    return _TreeBuilder().convert(value)


def from_tree(tree: Node, check: Callable[[object], None]) -> object:
    """Return the value of a tree. `check` is called on each object, after the objects inside it."""
    return _ObjectBuilder(tree, check).convert(tree)


class _ConvertedObject(NamedTuple):
    """An object that has a node already."""

    number: int
    node: Node
    # The object is kept alive, so that no later one can have the same `id()`.
    instance: object


class _TreeBuilder:
    """Converts values to trees. An object that occurs again becomes a reference to its node."""

    def __init__(self) -> None:
        self._kind_of_class = {cls: kind for kind, cls in CLASSES.items()}
        self._converted: dict[int, _ConvertedObject] = {}

    def convert(self, value: Any) -> object:
        """Return the tree of any value."""
        if type(value) in self._kind_of_class:
            return self._convert_object(value)
        if isinstance(value, dict):
            # As pairs, since the order of a JSON object's keys is not to be relied on.
            items = [[key, self.convert(item)] for key, item in value.items()]
            return {"kind": "dict", "items": items}
        if isinstance(value, tuple):
            return tuple(map(self.convert, value))
        if isinstance(value, list | range):
            return list(map(self.convert, value))
        if isinstance(value, np.random.RandomState):
            return {"kind": "RandomState", "state": self.convert(value.get_state(legacy=False))}
        if isinstance(value, np.random.Generator):
            return {"kind": "Generator", "state": self.convert(value.bit_generator.state)}
        if hasattr(value, "shape") and not isinstance(value, np.generic):
            return _array_to_tree(dense(value) if scipy.sparse.issparse(value) else value)
        return value

    def _convert_object(self, instance: object) -> Node:
        """Return the node of an instance of a declared class, or a reference to it."""
        earlier = self._converted.get(id(instance))
        if earlier is not None:
            earlier.node["id"] = earlier.number
            return {"kind": "same", "as": earlier.number}

        node: Node = {"kind": self._kind_of_class[type(instance)]}
        self._converted[id(instance)] = _ConvertedObject(len(self._converted), node, instance)
        # An unfitted estimator lacks its fitted attributes.
        node["fields"] = {
            stored_name: self.convert(getattr(instance, attribute))
            for stored_name, attribute in written_fields(type(instance)).items()
            if hasattr(instance, attribute)
        }
        if isinstance(instance, BaseEstimator):
            params = instance.get_params(deep=False)
            if "device" in params:
                # A torch.device is equivalent to its name, which loads without PyTorch.
                params["device"] = str(params["device"])
            node["params"] = {name: self.convert(param) for name, param in params.items()}
        return node


def _array_to_tree(value: ArrayLike) -> Array | Node:
    """Return a numeric array as it is, and a node for any other."""
    if isinstance(value, np.ma.MaskedArray):
        data = value.data if value.dtype == object else value.filled(0)
        return {"kind": "masked", "data": _array_to_tree(data), "mask": np.ma.getmaskarray(value)}
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array
    kind = "text" if array.dtype.kind in "US" else "objects"
    return {"kind": kind, "items": array.tolist()}


class _ObjectBuilder:
    """Converts the parts of one untrusted tree to values. Each node is built and checked once."""

    def __init__(self, tree: Node, check: Callable[[object], None]) -> None:
        self._check = check
        self._node_with_id = {node["id"]: node for node in _object_nodes(tree) if "id" in node}
        # The value of each node that has been built, by the node's `id()`.
        self._built: dict[int, object] = {}

    def convert(self, tree: object) -> Any:
        """Return the value of any part of the tree."""
        if isinstance(tree, list | tuple):
            return type(tree)(tree if holds_only_leaves(tree) else map(self.convert, tree))
        if not isinstance(tree, dict):
            return tree
        node = self._node_with_id[tree["as"]] if tree["kind"] == "same" else tree
        if id(node) not in self._built:
            value = self._build_node(node)
            self._check(value)
            self._built[id(node)] = value
        return self._built[id(node)]

    def _build_node(self, node: Node) -> object:
        """Build the value of a node, according to its kind."""
        kind = node["kind"]
        if kind == "dict":
            return {key: self.convert(item) for key, item in node["items"]}
        if kind == "masked":
            return _build_masked_array(self.convert(node["data"]), node["mask"])
        if kind == "objects":
            return np.array(node["items"], dtype=object)
        if kind == "text":
            return _build_text_array(node["items"])
        if kind in ("RandomState", "Generator"):
            return _build_random_generator(kind, self.convert(node["state"]))
        return self._build_object(_declared_class(kind), node)

    def _build_object(self, cls: type, node: Node) -> object:
        """Build an estimator from its parameters and attributes, or a dataclass from its fields."""
        attribute_of = saved_fields(cls)
        stored = node["fields"]
        if not issubclass(cls, BaseEstimator):
            # A dataclass declares its stored fields in the order of its constructor's arguments.
            arguments = [self.convert(stored[stored_name]) for stored_name in attribute_of]
            return cls(*arguments)

        params = {name: self.convert(param) for name, param in node["params"].items()}
        estimator = cls(**params)
        for stored_name, attribute in attribute_of.items():
            if stored_name in stored:
                setattr(estimator, attribute, self.convert(stored[stored_name]))
        return estimator


def _declared_class(kind: str) -> type:
    """Return the class that is stored under this name, after importing it if need be."""
    if kind in dir(dask_rff):
        getattr(dask_rff, kind)
    if kind not in CLASSES:
        # Each family's checks import the classes that they check.
        import_all_checks()
    if kind not in CLASSES:
        raise ValueError(
            f"it holds a {kind!r}, which neither this release nor an imported module declares"
        )
    return CLASSES[kind]


def _object_nodes(tree: Node | list[object] | tuple[object, ...]) -> Iterator[Node]:
    """Yield every node in a tree that stands for an instance of a declared class."""
    if isinstance(tree, dict) and "fields" in tree:
        yield tree
    children = tree.values() if isinstance(tree, dict) else tree
    if holds_only_leaves(children):
        return
    for child in children:
        if isinstance(child, dict | list | tuple):
            yield from _object_nodes(child)


def _build_masked_array(data: Array, mask: Array) -> Array:
    if data.shape != mask.shape or mask.dtype != bool:
        raise ValueError("a masked array and its mask do not match")
    return np.ma.masked_array(data, mask)


def _build_text_array(items: list[object]) -> Array:
    """Return an array of fixed-width strings, unless padding them would take too much memory."""
    texts = np.array(items, dtype=object)
    longest = max(map(len, texts.flat), default=0)
    if texts.size * longest > _MAX_TEXT_ARRAY_CHARACTERS:
        raise ValueError(f"an array of text has over {_MAX_TEXT_ARRAY_CHARACTERS:,} characters")
    return np.array(items)


def _build_random_generator(
    kind: str, state: dict[str, Any]
) -> np.random.Generator | np.random.RandomState:
    """Return a generator of this kind with this state, after checking what NumPy does not."""
    name = state["bit_generator"]
    if name not in _BIT_GENERATORS:
        raise ValueError(f"it names the unknown generator {name!r}")
    # NumPy would read its buffers at any position, even out of bounds.
    are_positions_valid = (
        0 <= state["state"].get("pos", 0) <= _MT19937_WORDS
        and 0 <= state.get("buffer_pos", 0) <= _PHILOX_WORDS
    )
    if not are_positions_valid:
        raise ValueError("the state of a random generator is out of range")

    bit_generator = getattr(np.random, name)()
    if kind == "Generator":
        bit_generator.state = state
        return np.random.Generator(bit_generator)
    random_state = np.random.RandomState(bit_generator)
    random_state.set_state(state)
    return random_state
