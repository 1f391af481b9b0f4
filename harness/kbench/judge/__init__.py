"""The trusted side: seeds, expected values, comparison and the last word on time.

Start at `evaluate.py`. Nothing here runs a solution's code or a problem's.
"""
