"""Records calls in this process, and makes their arguments again."""

import contextlib
import os
import subprocess
import sys

import torch

from kernelgate import Draw
from kernelgate.numerics import calling
from kernelgate.recording.file import Recording
from kernelgate.recording.inputs import RecordedCall
from kernelgate.recording.session import record

sdpa = torch.nn.functional.scaled_dot_product_attention


@contextlib.contextmanager
def recording(folder, **settings):
    """Yields a recording, which is filled in when the block ends."""
    found, path = Recording(), folder / "calls.safetensors"
    path.unlink(missing_ok=True)
    with record(path, **settings):
        yield found
    if path.exists():
        vars(found).update(vars(Recording.load(path)))


def counts(recorded):
    return sorted((kind.label, kind.count, kind.backward) for kind in recorded.kinds if not kind.has_values)


def arguments(context, recorded, kind, largest_pool=2**24):
    call = RecordedCall(kind, recorded.blobs, largest_pool)
    call.nbytes()
    return call.make(Draw(torch.float32, "cpu", 0), context.suite.specs[kind.kernel])


def reference_of_sample(context, recorded, **settings):
    """What the contract gives for the one call whose values were kept."""
    (kind,) = (kind for kind in recorded.kinds if kind.has_values)
    args = calling.map_floats(arguments(context, recorded, kind, **settings), torch.Tensor.float)
    spec = context.suite.specs[kind.kernel]
    return calling.call_reference(spec, spec.reference, args)["out"]


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def attend(queries, keys, heads=2, dim=16, dtype=torch.float32, **options):
    q, k, v = (normal(1, heads, length, dim, dtype=dtype, seed=n) for n, length in enumerate([queries, keys, keys]))
    return sdpa(q, k, v, **options)


def start(folder, *words, **settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "TRITON_INT"))}
    environment |= {"KERNELGATE_DEVICE": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment |= settings.pop("environment", {})
    return subprocess.Popen(
        [sys.executable, "-m", "kernelgate", *words], cwd=folder, env=environment, **pipes, **settings
    )


def kernelgate(folder, *words, **settings):
    """The exit status, and all that was printed."""
    with start(folder, *words, **settings) as process:
        output = process.communicate(timeout=600)[0]
    return process.returncode, output


def record_doubling(root, path, lengths, trained=(), dtype=torch.bfloat16, kernel="double"):
    """Records calls of a `kernel` of the suite at `root`. Those with a `trained` length get a backward pass."""

    def twice(x):
        return x * 2

    with contextlib.chdir(root), record(path, functions={twice: kernel}):
        for length in lengths:
            out = twice(torch.empty(length, dtype=dtype, requires_grad=length in trained))
            if length in trained:
                out.sum().backward()
