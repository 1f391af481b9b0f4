"""Print a Ray cluster's address. A line of input kills its second node; the end, all of it.

The argument counts the second node's GPUs. With any, a new node then takes them over.
"""

import sys

from ray.cluster_utils import Cluster

NODE = {"num_cpus": 1, "object_store_memory": 80_000_000}

if __name__ == "__main__":
    cluster, gpus = Cluster(), int(sys.argv[1])
    try:
        cluster.add_node(include_dashboard=False, num_gpus=0, **NODE)
        second = cluster.add_node(num_gpus=gpus, **NODE)
        print(cluster.address, flush=True)
        if sys.stdin.readline():
            cluster.remove_node(second, allow_graceful=False)
            if gpus:
                cluster.add_node(num_gpus=gpus, **NODE)
            sys.stdin.read()
    finally:
        cluster.shutdown()
