"""How kbench's processes talk: framing, typed messages, and where tensors lie in shared memory."""
