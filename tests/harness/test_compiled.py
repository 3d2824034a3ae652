"""The checks' own compilations leave nothing behind that a later `torch.compile` would meet."""

import subprocess
import sys

import torch

from kernelgate.numerics.precision import Compiled


def test_the_users_function_keeps_its_whole_allowance_of_graphs():
    def formula(x):
        return x * 2

    limit, graphs = torch._dynamo.config.recompile_limit, []
    ours = Compiled(formula, dynamic=False, backend="eager")
    for size in range(limit + 1):
        ours(torch.ones(size))
    assert torch._dynamo.config.recompile_limit == limit
    theirs = torch.compile(formula, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert theirs(torch.ones(99)).sum() == 198
    # A size that had been seen to change would be an input of the graph.
    assert [len(graph.graph.find_nodes(op="placeholder")) for graph in graphs] == [1]


def test_inductor_finds_the_same_vector_instructions_afterwards():
    """It remembers its first answer for the whole process, and its cache holds code that relies on that answer."""
    code = """
import torch
from torch._inductor import cpu_vec_isa
from kernelgate.numerics.precision import Compiled

Compiled(lambda x: x * 2)(torch.ones(99))
remembered = list(map(str, cpu_vec_isa.valid_vec_isa_list()))
cpu_vec_isa.valid_vec_isa_list.cache_clear()
assert remembered == list(map(str, cpu_vec_isa.valid_vec_isa_list()))
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=600)
