"""Code that Numba compiles. The tests compare each kernel with Pillow's or libjpeg's own result.

Numba checks no bounds. So every index here is either checked on the line that uses it, or bounded by a check that a
comment names. Import these modules through `transforms.compiled` only.
"""
