# One image for the scheduler, the workers and JupyterLab, which must all run the same versions.
FROM python:3.12-slim

COPY pyproject.toml README.md /src/
COPY dask_rff /src/dask_rff
RUN pip install --no-cache-dir "/src[dashboard,plot,xarray]" jupyterlab s3fs \
    && useradd --uid 1000 dask \
    && install --directory --owner dask /data

COPY deploy/dask.yaml /etc/dask/dask.yaml
COPY examples/cluster.ipynb /examples/

# Any user id can write here.
ENV HOME=/tmp
USER 1000
WORKDIR /data
