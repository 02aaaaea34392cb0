"""The modules.

Users subclass these, so a method that only the rest of the runtime calls, such as ``__layers__``,
has a special name: it cannot clash with a method or attribute of theirs.
"""
