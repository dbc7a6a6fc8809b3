"""From a trace to a number of replicas. docs/sizing.md has the rules.

Only trials on a real server decide the answer. A model of its pace says which trial to run next,
and how far the requests that a trial begins with have come.
"""
