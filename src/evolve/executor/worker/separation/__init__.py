"""Runs the scorer and the candidate as two processes that exchange calls.

The scorer's process runs the user's script, with a stub in place of each target. The candidate's process holds the
targets and the definitions that they may use, in a folder of its own. The scorer is trusted and the candidate is not,
so arguments go one way as pickles, and results come back as JSON.

What a candidate may do is decided by facts about the original, which a first job collects: the survey.
"""
