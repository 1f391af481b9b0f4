"""An NVIDIA card as a device."""
