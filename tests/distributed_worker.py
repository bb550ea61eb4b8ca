"""One of the two processes of test_sharding.py: ``address``, ``process number``, ``folder``."""

import functools
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxlib import _jax
from support import blobs

import mvjax as mv

if __name__ == "__main__":
    address, process, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    # Gloo listens on whatever the host's name resolves to, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    rows = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
    X, y = (
        jax.make_array_from_process_local_data(rows, np.split(a, 2)[process]) for a in blobs(4000)
    )
    model = mv.discriminant.fit(X, y, 3)
    mv.check(model)
    (own,) = mv.discriminant.predict_log_proba(model, X).addressable_shards
    np.save(f"{folder}/{process}.npy", own.data)
