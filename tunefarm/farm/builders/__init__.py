"""The processes in which TVM runs, on this machine or on a Dask cluster."""
