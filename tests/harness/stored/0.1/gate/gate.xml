<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite name="kernelgate gate" tests="4" failures="1" errors="0" skipped="3">
    <properties>
      <property name="format" value="kernelgate-gate" />
      <property name="version" value="1" />
      <property name="base" value="8ce09af2cbefe61175efc416e3196a67ceb0f594" />
      <property name="device" value="CPU (Triton's interpreter)" />
      <property name="torch" value="2.11.0+cu130" />
      <property name="triton" value="3.6.0" />
      <property name="python" value="3.11.7" />
    </properties>
    <testcase classname="double" name="checks: tests/test_double.py::test_strict[triton-bfloat16-tail]">
      <failure message="failed: out: max error 91.4 roundoffs, limit 4; rms error 90.6 roundoffs, limit 0.6 + 0.67 for its size; bias error 90.6 roundoffs, limit 0.1 + 0.67 for its size">out: max error 91.4 roundoffs, limit 4; rms error 90.6 roundoffs, limit 0.6 + 0.67 for its size; bias error 90.6 roundoffs, limit 0.1 + 0.67 for its size
  worst at [row=8]: got 0.1484375, expected 0.09863281
  9 of 9 elements are over the limit on their own; no cluster along any axis
dx: max error 91 roundoffs, limit 4; rms error 90.6 roundoffs, limit 0.6 + 0.67 for its size; bias error 90.6 roundoffs, limit 0.1 + 0.67 for its size
  worst at [row=0]: got -2.265625, expected -1.507812
  9 of 9 elements are over the limit on their own; no cluster along any axis

rerun: pytest 'tests/test_double.py::test_strict[triton-bfloat16-tail]' --device=cpu</failure>
    </testcase>
    <testcase classname="double" name="checks: 1 skipped">
      <skipped message="not measured: needs a GPU" />
    </testcase>
    <testcase classname="double" name="speed: it didn't pass its checks">
      <skipped message="not measured: it didn't pass its checks" />
    </testcase>
    <testcase classname="double" name="memory: it didn't pass its checks">
      <skipped message="not measured: it didn't pass its checks" />
    </testcase>
    <system-out>Base: HEAD 8ce09af2cbef
Measured with: device CPU (Triton's interpreter), torch 2.11.0+cu130, triton 3.6.0, python 3.11.7
Picked double: kernels/double.py changed

Not measured
  double: checks: 1 skipped: needs a GPU
  double: speed: it didn't pass its checks
  double: memory: it didn't pass its checks

Failed
  double: checks: tests/test_double.py::test_strict[triton-bfloat16-tail]: out: max error 91.4 roundoffs, limit 4; rms error 90.6 roundoffs, limit 0.6 + 0.67 for its size; bias error 90.6 roundoffs, limit 0.1 + 0.67 for its size
      out: max error 91.4 roundoffs, limit 4; rms error 90.6 roundoffs, limit 0.6 + 0.67 for its size; bias error 90.6 roundoffs, limit 0.1 + 0.67 for its size
        worst at [row=8]: got 0.1484375, expected 0.09863281
        9 of 9 elements are over the limit on their own; no cluster along any axis
      dx: max error 91 roundoffs, limit 4; rms error 90.6 roundoffs, limit 0.6 + 0.67 for its size; bias error 90.6 roundoffs, limit 0.1 + 0.67 for its size
        worst at [row=0]: got -2.265625, expected -1.507812
        9 of 9 elements are over the limit on their own; no cluster along any axis

      rerun: pytest 'tests/test_double.py::test_strict[triton-bfloat16-tail]' --device=cpu

kernelgate gate: regression in checks
</system-out>
  </testsuite>
</testsuites>
