"""All that differs between a GPU and the CPU, behind the one interface in `base.py`."""
