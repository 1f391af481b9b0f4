"""The ways to use kbench. Each is a thin caller of `kbench.client`, and none imports torch."""
