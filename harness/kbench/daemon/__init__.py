"""The lifetimes of kbench's processes. Nothing here knows about kernels."""
