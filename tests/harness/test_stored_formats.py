"""Whatever an earlier release stored still opens, and whole.

Each folder of stored/ was written by that release, for tiny suites, with a stand-in for the GPU's clock. Only paths and
the host's description were taken out. Release 0.2 writes the two TOML files exactly as 0.1 does.
"""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kernelgate import cli
from kernelgate.audit import equivalents
from kernelgate.audit.journal import Journal
from kernelgate.audit.mutant_runs import MutantRunner
from kernelgate.audit.mutants import mutants_of
from kernelgate.gate import output, reports, selftest
from kernelgate.gate.findings import Finding, Verdict
from kernelgate.gate.interval import Comparison
from kernelgate.records import Run
from kernelgate.suite import tolerances

from . import test_benchmarks
from ._audited import FILES
from ._tiny_suite import write
from .running import run_pytest

STORED = Path(__file__).with_name("stored")
VERSIONS = {"0.1": 1, "0.2": 2}
MUTANTS = list(mutants_of("kernels/row_sum.py", FILES["kernels/row_sum.py"]))


@pytest.fixture(params=VERSIONS)
def stored(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / request.param)


def holds(new, old):
    """Whether every value of `old` is in `new`, which may have more fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_a_table():
    rows = tolerances.load(STORED / "0.1/tolerances.toml")["norm"]
    assert list(rows) == ["bfloat16", "float16", "float32"]
    assert rows["bfloat16"].limits == {"rms": 0.6, "max": 4.0, "bias": 0.1, "atol": 0.08, "rtol": 0.08}


@pytest.mark.parametrize("name", ["gate/head.json", "benchmark-run.json"])
def test_a_saved_run_keeps_every_value_and_can_be_reported(stored, name):
    data = json.loads((stored / name).read_text())
    assert (data.pop("format"), data.pop("version")) == ("kernelgate-run", VERSIONS[stored.name])
    assert holds(dataclasses.asdict(Run.load(stored / name)), data)
    assert cli.main(["report", str(stored / name), "-o", str(stored / "page.html")]) == 0
    assert ("0.400" if "benchmark" in name else "out is wrong") in (stored / "page.html").read_text()


def test_a_saved_run_has_the_causes_of_its_skips(stored):
    records = Run.load(stored / "gate/head.json").records
    assert [(each.outcome, each.skip_cause) for each in records] == [
        ("skipped", "no GPU"),
        ("passed", ""),
        ("failed", ""),
    ]


def test_pytest_benchmarks_json_is_compared_with(stored):
    conftest = f'pytest_plugins = ["kernelgate.plugin"]\n{test_benchmarks.PLUGIN}'
    files = {"conftest.py": conftest, "tests/test_double.py": test_benchmarks.SPEC}
    suite = write(stored / "suite", files | {"tolerances.toml": test_benchmarks.TABLE})
    options = ["-k", "triton and forward", f"--benchmark-compare={stored / 'benchmark.json'}"]
    options += ["--benchmark-compare-fail=median:50%", "--benchmark-json=new.json"]
    process = run_pytest("--benchmark-only", *options, cwd=suite, environment={"SECONDS_EACH": "8e-4"})
    assert "Field 'median' has failed PercentageRegressionCheck: 100.0" in process.stdout
    old, new = (json.loads(path.read_text()) for path in (stored / "benchmark.json", suite / "new.json"))
    assert old["machine_info"]["kernelgate"]["version"] == new["machine_info"]["kernelgate"]["version"]
    assert old["benchmarks"][0]["extra_info"].keys() <= new["benchmarks"][0]["extra_info"].keys()


def test_the_gates_reports_are_written_alike_today_and_may_be_replaced(stored):
    folder = stored / "gate"
    data = json.loads((folder / "gate.json").read_text())
    verdict = Verdict(**{field.name: data[field.name] for field in dataclasses.fields(Verdict)})
    verdict.findings = [Finding(**each) for each in data["findings"]]
    assert json.loads(reports.as_json(verdict)) == data
    assert reports.markdown(verdict).splitlines()[:2] == (folder / "gate.md").read_text().splitlines()[:2]
    old, new = (ElementTree.fromstring(text) for text in ((folder / "gate.xml").read_text(), reports.junit(verdict)))
    assert [(each.tag, each.attrib) for each in new.iter()] == [(each.tag, each.attrib) for each in old.iter()]
    assert set(folder.iterdir()) <= set(output.prepare(folder, [*reports.FILES, *output.RUN_FILES]))


def test_a_self_test_gives_its_outcomes_again_and_may_be_replaced(stored):
    data = json.loads((stored / selftest.FILE_NAME).read_text())
    assert (data["format"], data["version"]) == (selftest.FORMAT, VERSIONS[stored.name])
    for name, comparisons in data["kernels"]["same"].items():
        assert {Comparison(**each).outcome for each in comparisons} == {"slower" if "planted" in name else "within"}
    assert output.prepare(stored, [selftest.FILE_NAME]) == [stored / selftest.FILE_NAME]


def test_an_audit_resumes_from_its_journal(stored):
    with contextlib.closing(Journal(stored / "audit.sqlite")) as journal:
        ((name, saved),) = journal.read("fates").items()
        (fingerprint,) = journal.read("baselines")
        runner = MutantRunner(journal, {"kernels/row_sum.py": ["row_sum"]}, {"row_sum": fingerprint})
        (mutant,) = (each for each in MUTANTS if each.name.id == name)
        assert saved["verdict"] == "killed"
        assert holds(dataclasses.asdict(runner.result(mutant)), saved)


def test_an_equivalent_mutant_is_still_found_by_its_name():
    reasons = equivalents.load(STORED / "0.1" / equivalents.FILE_NAME)
    assert [reasons[each.name] for each in MUTANTS if each.name in reasons] == ["No row is that long."]
