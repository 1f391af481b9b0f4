"""From a live model to problems (`session.py`), and from runs back into it (`applied.py`).

Both work in the process of the model's owner. So this front end alone imports torch, and runs a
solution outside the sandbox.
"""


class Unfit(Exception):
    """Why a module or a call cannot be captured, as a clause that starts with "it"."""
