"""Which cases are checked, and whether their outputs are right."""
