"""The measuring loop, and how its two clocks are reconciled."""
