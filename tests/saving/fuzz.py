"""A seeded fuzz of saved files: `python -m tests.saving.fuzz FIRST_SEED N_CASES`.

It runs in a process of its own, under caps on time and memory, since a fault may be a crash.
Damaged bytes must give the same model or a ValueError that names the file. A description that was
changed under a matching checksum may be another model, which must then work or raise ValueError.
"""

import copy
import faulthandler
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

import dask_rff as rff
from tests.saving import samples, structures
from tests.saving.stores import Store

SECONDS_PER_CASE = 60
SPARE_BYTES = 2**31
ODD_VALUES = [None, True, 0, 1, -1, 2, 64, 10**9, 2**63, -(2**70), 0.5, 1e300, "", "x", [], {}]
ODD_VALUES += [{"float": "nan"}, {"tuple": []}, {"map": {"kind": "same", "as": 0}}]
METHODS = ["predict", "predict_proba", "decision_function", "predict_interval"]
METHODS += ["transform", "memberships"]


def results(obj, X):
    if isinstance(obj, rff.Gram):
        return [obj.S, obj.G0, obj.features.transform(X)]
    found = [getattr(obj, name)(X) for name in METHODS if hasattr(obj, name)]
    return found + results(obj.gram_, X) if hasattr(obj, "gram_") else found


def damaged(content, rng):
    start, size = rng.randrange(len(content)), rng.choice([1, 4, 64, 1000])
    middle = rng.choice(
        [bytes([content[start] ^ 1 << rng.randrange(8)]), bytes(size), rng.randbytes(size)]
    )
    resume = rng.choice([start + len(middle)] * 4 + [start, len(content)])
    return content[:start] + middle + content[resume:]


def change_a_value(store, rng):
    places = store.places()
    # Long lists of knots must not take all the draws.
    weights = [1 / len(container) if isinstance(container, list) else 1 for container, _ in places]
    [(container, key)] = rng.choices(places, weights)
    value, way = container[key], rng.randrange(5)
    if way == 0:
        del container[key]
    elif way == 1 and isinstance(value, list):
        container[key] = value * 2
    elif way == 2 and type(value) is int:
        container[key] = value + rng.choice([-1, 1])
    elif way == 3:
        other, other_key = rng.choices(places, weights)[0]
        container[key] = copy.deepcopy(other[other_key])
    else:
        container[key] = copy.deepcopy(rng.choice(ODD_VALUES))


def change_an_array(store, rng):
    description = rng.choice(store.arrays())
    array = store.read(description)
    with_odd_entry = array.copy()
    if array.size:
        odd = rng.choice([-1, 2**30, 0] if array.dtype.kind != "f" else [np.nan, np.inf, -1e300, 0])
        with_odd_entry.flat[rng.randrange(array.size)] = np.array(odd).astype(array.dtype)
    flat = np.atleast_1d(array)
    changes = [flat[:-1], flat[..., :-1], flat[:0], np.r_[flat, flat], flat.T, flat[None]]
    changes += [flat.ravel(), array.astype(rng.choice(["f2", "f4", "f8", "i1", "i4", "i8", "?"]))]
    store.replace(description, rng.choice([*changes, *[with_odd_entry] * 3]))


def run_case(sound, X, expected, rng):
    """Return what became of one spoilt copy of the file, or raise."""
    path, way = sound.with_name("spoilt.zip"), rng.randrange(5)
    if way == 0:
        path.write_bytes(damaged(sound.read_bytes(), rng))
    else:
        store = Store(sound)
        (change_an_array if way == 1 and store.arrays() else change_a_value)(store, rng)
        store.write(path)
    try:
        loaded = rff.load(path)
    except ValueError as error:
        if str(path) not in str(error):
            raise
        return "refused"
    if way == 0:
        np.testing.assert_equal(results(loaded, X), expected)
        return "unharmed"
    try:
        results(loaded, X)
    except ValueError:
        return "refused the rows"
    return "worked"


def main(first_seed, n_cases):
    warnings.simplefilter("ignore")
    models = structures.build()
    objects = {name: (obj, samples.X[:5]) for name, obj in samples.build().items()} | models
    # The models of raw tables have most of the fields, and all the compiled indices.
    names, outcomes = [*objects, *list(models) * 5], Counter()
    with tempfile.TemporaryDirectory() as folder:
        folder, expected = Path(folder).resolve(), {}
        for name, (obj, X) in objects.items():
            rff.save(obj, folder / f"{name}.zip")
            expected[name] = results(obj, X)
        if sys.platform == "linux":
            process = psutil.Process()
            process.rlimit(psutil.RLIMIT_AS, [process.memory_info().vms + SPARE_BYTES] * 2)
        faulthandler.enable()
        for seed in range(first_seed, first_seed + n_cases):
            faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
            rng = random.Random(seed)
            name = rng.choice(names)
            try:
                outcome = run_case(folder / f"{name}.zip", objects[name][1], expected[name], rng)
            except Exception:
                print(f"Seed {seed}, {name}: {traceback.format_exc(-2)}")
                outcome = "failed"
            outcomes[outcome] += 1
    print(dict(outcomes))
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
