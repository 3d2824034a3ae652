"""A test suite for GPU kernels: is it right, how fast is it, and did this change make either worse?"""
