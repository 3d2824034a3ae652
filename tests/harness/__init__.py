"""Tests of kernelgate's own machinery."""
