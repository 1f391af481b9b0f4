"""The code that runs beside a solution, inside the sandbox. The reference gets the same code.

None of it is trusted: a solution can change all of it. It holds no secret, and all that it sends
is a claim that the judge checks.
"""
