"""Made-up runs for the tests of `kernelgate report`."""

from kernelgate.records import Record, Run, Timing

MARKUP = "<script>alert(1)</script>\"'&|*_[x](y)"


def record(check="strict", *, kernel="norm", impl="triton", dtype="bfloat16", variant="T5", **fields):
    return Record(f"test_{check}[{impl}-{dtype}-{variant}]", kernel, check, impl, dtype, variant, **fields)


def timed(impl, seconds, case="T5", direction="forward", source="", **fields):
    """Moves 3 GB, which a copy does in 1 ms."""
    timing = Timing(
        case, direction, seconds, 25e-6, 64 * 2**20, 0, 3e9, 1e-3, 700e12, source, wall_seconds=1.5 * seconds
    )
    return record("benchmark", impl=impl, variant=f"{case}-{direction}", timing=timing, **fields)


def save(path, *records, device="GPU A", **fields):
    environment = {"device": device, "torch": "2.11.0", "date": "2026-01-02T03:04:05+00:00"}
    Run(environment, list(records), **fields).save(path)
    return str(path)
