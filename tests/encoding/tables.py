"""A small table with a column of every kind, and the forms in which users hold one."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa


def mixed(n_rows=300, seed=0):
    """Return the table, and a y that depends on most of its columns."""
    rng = np.random.default_rng(seed)
    hours = pd.to_timedelta(rng.integers(0, 9000, n_rows), "h")
    table = pd.DataFrame(
        {
            "size": np.where(rng.random(n_rows) < 0.1, np.nan, rng.lognormal(size=n_rows).round(3)),
            "count": rng.poisson(3, n_rows),
            "town": rng.choice(["Ayr", "Ely", "Łódź", "St Ives", None], n_rows),
            "code": [f"k{number}" for number in rng.integers(0, 40, n_rows)],
            "member": rng.random(n_rows) < 0.3,
            "when": pd.Timestamp("2023-01-01") + hours,
            "id": [f"row-{seed}-{number}" for number in range(n_rows)],
            "year": 2024,
        }
    )
    signal = table["size"].fillna(0).clip(0, 3) + (table["town"] == "Ely") + table["member"]
    return table, signal.to_numpy() + np.sin(table["when"].dt.hour / 4).to_numpy()


def arrow(table):
    return pa.Table.from_pandas(table, preserve_index=False)


def uneven(table):
    """A Dask frame with an empty partition, and one of a single row."""
    bounds = [(0, 1), (1, 1), (1, 130), (130, None)]
    return dd.from_map(lambda rows: table[slice(*rows)], bounds, meta=table[:0])


FORMS = {
    "objects": lambda table: table.astype(object),
    "nullable": lambda table: table.convert_dtypes(),
    "arrow-backed": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda table: table.astype({"town": "category", "code": "category"}),
    "text": lambda table: table.astype("string"),
    "arrow": arrow,
    "arrow in chunks": lambda table: pa.Table.from_batches(arrow(table).to_batches(70)),
    "polars": pl.from_pandas,
    "polars categorical": lambda table: pl.from_pandas(table).cast({"town": pl.Categorical}),
    "dask": lambda table: dd.from_pandas(table, npartitions=3),
    "dask objects": lambda table: dd.from_pandas(table.astype(object), npartitions=2),
    "dask categorical": lambda t: dd.from_pandas(t, npartitions=4).astype({"code": "category"}),
    "dask uneven": uneven,
}
