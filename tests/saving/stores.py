"""Taking a saved zip file apart, and putting it together again under matching checksums."""

import hashlib
import json
import zipfile

import numpy as np


class Store:
    """The members of a saved object. `content` is its description, which may be changed."""

    def __init__(self, path):
        with zipfile.ZipFile(path) as zipped:
            self.members = {name: zipped.read(name) for name in zipped.namelist()}
        self.group = json.loads(self.members.pop("zarr.json"))
        self.header = self.group["attributes"]["dask_rff"]

    @property
    def content(self):
        return self.header["content"]

    def write(self, path, compression=zipfile.ZIP_STORED):
        text = json.dumps(self.content, sort_keys=True, separators=(",", ":"))
        self.header["sha256"] = hashlib.sha256(text.encode()).hexdigest()
        with zipfile.ZipFile(path, "w", compression) as zipped:
            for name, content in {"zarr.json": json.dumps(self.group), **self.members}.items():
                zipped.writestr(name, content)
        return path

    def places(self):
        """Return the container and the key of every value in the description."""
        places, containers = [], [self.content]
        for container in containers:
            for key in container if isinstance(container, dict) else range(len(container)):
                places.append((container, key))
                if isinstance(container[key], dict | list):
                    containers.append(container[key])
        return places

    def values(self):
        return [container[key] for container, key in self.places()]

    def arrays(self):
        return [container[key] for container, key in self.places() if key == "array"]

    def fields(self, kind):
        """Return the fields of the first object of this kind."""
        nodes = (value for value in self.values() if isinstance(value, dict))
        return next(node for node in nodes if node.get("kind") == kind)["fields"]["map"]

    def read(self, description):
        content = self.members.get(f"{description['path']}/c/0", b"")
        flat = np.frombuffer(content, description["dtype"])
        return flat.reshape(description["shape"], order=description["order"]).copy()

    def replace(self, description, array):
        """Store another array in the place of this one."""
        path, content = description["path"], array.tobytes()
        metadata = json.loads(self.members[f"{path}/zarr.json"])
        metadata |= {"shape": [array.size], "data_type": array.dtype.name}
        metadata["chunk_grid"]["configuration"]["chunk_shape"] = [max(array.size, 1)]
        self.members |= {f"{path}/zarr.json": json.dumps(metadata), f"{path}/c/0": content}
        description.update(shape=list(array.shape), dtype=array.dtype.str, order="C")
        description["sha256"] = hashlib.sha256(content).hexdigest()
