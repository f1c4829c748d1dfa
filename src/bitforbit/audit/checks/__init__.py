"""The checks, one module for each group. They run in the parent process.

A check takes a `CandidateRun` and returns a `Verdict`. `sequence` orders them, and `auditor` runs a whole
audit.
"""
