"""The `Model` and `get_inputs` of problems in other harnesses' formats."""
