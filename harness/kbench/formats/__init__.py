"""From text and files to the types of `kbench.schema`."""
