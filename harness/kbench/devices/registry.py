"""The devices by their names."""

from kbench.devices.base import Device
from kbench.devices.cpu import Cpu
from kbench.devices.cuda.device import Cuda

DEVICES: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}
