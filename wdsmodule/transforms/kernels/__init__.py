"""Code that Numba compiles. Each kernel gives the very pixels that the code without it gives, only sooner.

Numba checks no bounds. So every index here is either checked on the line that uses it, or bounded by a check that a
comment names. Import these modules through `transforms.compiled` only.
"""
