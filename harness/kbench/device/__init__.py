"""What the judge and the runners both need of a device. CPU and CUDA differ only behind this."""

from kbench.device.cpu import HostRegion
from kbench.device.cuda import CardRegion
from kbench.device.region import Layout, Region

REGIONS: dict[str, type[Region]] = {"cpu": HostRegion, "cuda": CardRegion}

__all__ = ["REGIONS", "Layout", "Region"]
