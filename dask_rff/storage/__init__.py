"""Reading and writing files and Zarr stores, on a local disk or an object store.

| Module | Job |
|---|---|
| `location`, `zipped`, `files` | Paths and URLs, zipped stores, and operations on single files |
| `reading`, `conventions`, `absent_chunks`, `strict_store` | Zarr arrays as Dask arrays |
| `staging`, `locking` | Replacing a result atomically, even with several writers |
| `writing`, `tables` | Writing a Zarr array, or a Parquet or CSV file |
| `tree`, `archive`, `archive_reader`, `migrations` | The saved format of models |
| `scratch` | Temporary files |
"""
