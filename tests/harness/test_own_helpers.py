"""A suite may have a `_helpers.py` of its own beside its kernels and its references."""

from kernelgate import cli

from .running import saved_run


def test_a_suite_gets_its_own_helpers_and_ours_for_the_rest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["init", "mine"]) == 0
    for folder in ("kernels", "references"):
        (tmp_path / folder / "_helpers.py").write_text(f"Gpu = overrides = Compiled = OWN = {folder!r}")
        with (tmp_path / folder / "mine.py").open("a") as file:
            file.write(f"from ._helpers import OWN, Gpu\nassert OWN == Gpu == {folder!r}")
    process, run = saved_run(tmp_path, "-n0", "-k", "configurations and bfloat16", cwd=tmp_path)
    assert [record.outcome for record in run.records] == ["passed"], process.stdout
