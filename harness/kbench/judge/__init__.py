"""The trusted side: seeds, expected values, comparison and the last word on time.

Start at `evaluation.py`. Nothing here imports `kbench.runner`, or runs a solution's code.
"""
