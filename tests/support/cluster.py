"""A real Dask cluster of local processes."""

import contextlib


@contextlib.contextmanager
def local_client():
    import distributed

    # With no address, the scheduler's web server takes one fixed port, even with no dashboard.
    web = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    sizes = {"n_workers": 2, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(host="127.0.0.1", silence_logs=50, **sizes, **web) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client
