"""Map a kernel over the blocks of a Dask array, on two workers with a device each."""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from numpy.typing import NDArray

import aclasync.dask
from aclasync import Context, Program, Scope

Block = NDArray[np.float32]

SOURCE = """
__kernel void soften(__global float *x)
{ size_t i = get_global_id(0); x[i] = x[i] / (1 + fabs(x[i])); }
"""


async def prepare(context: Context) -> Program:
    """Runs once on each worker."""
    return await context.build(SOURCE)


async def soften_on_device(scope: Scope, program: Program, block: Block) -> Block:
    """Runs on the worker's event loop. The tensor goes with the scope."""
    x = await scope.upload(block)
    scope.launch(program.soften, x, global_size=x.size)
    return await x.read()


def soften(block: Block) -> Block:
    """The Dask task."""
    return aclasync.dask.run(soften_on_device, aclasync.dask.shared(), block)


def start_cluster() -> LocalCluster:
    """Two worker processes, with every port on loopback and no dashboard."""
    return LocalCluster(  # type: ignore[no-untyped-call]
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


def main() -> None:
    values = np.random.default_rng(0).standard_normal((256, 256), dtype=np.float32)
    x = da.from_array(values, chunks=64)  # type: ignore[no-untyped-call]
    with start_cluster() as cluster, Client(cluster) as client:  # type: ignore[no-untyped-call]
        client.register_plugin(aclasync.dask.ContextPlugin(prepare))
        # With meta, Dask does not try the function out here, where there is no worker.
        y = x.map_blocks(soften, meta=np.empty((0, 0), np.float32))
        result = y.compute()
    error = abs(result - values / (1 + abs(values))).max()
    print(f"{y.npartitions} blocks; the largest difference from NumPy is {error:.1e}")


if __name__ == "__main__":
    main()
