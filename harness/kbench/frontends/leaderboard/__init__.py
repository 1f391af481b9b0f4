"""The leaderboard: judge a tree of solutions, rank stored runs, guard against regressions.

Start at `job.py`. Every output is drawn from one `schema.Leaderboard`.
"""
