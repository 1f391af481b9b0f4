"""Print a Ray cluster's address. A line of input kills its second node; the end, all of it."""

import sys

from ray.cluster_utils import Cluster

NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80_000_000}

if __name__ == "__main__":
    cluster = Cluster()
    try:
        cluster.add_node(include_dashboard=False, **NODE)
        second = cluster.add_node(**NODE)
        print(cluster.address, flush=True)
        if sys.stdin.readline():
            cluster.remove_node(second, allow_graceful=False)
            sys.stdin.read()
    finally:
        cluster.shutdown()
