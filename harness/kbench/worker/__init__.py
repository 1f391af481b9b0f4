"""The code that runs beside a solution or a problem, inside the sandbox.

None of it is trusted: a solution can change all of it. All that it sends is a claim that the judge
checks. Only the reference's worker learns the seeds of inputs.
"""
