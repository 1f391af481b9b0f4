"""How evaluations share one card: admission, memory, and turns for timing."""
