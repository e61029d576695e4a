"""The self-check: `selfcheck` tries a variant at its first use, and `check_all` tries all.

The cases that both run are in the `*_cases` modules.
"""
