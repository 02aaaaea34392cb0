"""The part of ``verify`` that needs only NumPy: the operator's cases, their files and the report.

Nothing in it is public.
"""
