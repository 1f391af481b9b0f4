<testsuites name="kbench">
  <testsuite name="relu, AMD EPYC (one core), native precision, version 808072b6" tests="2" failures="1" errors="0" skipped="0">
    <testcase classname="relu" name="own">
      <system-out>0.30×, rank 1</system-out>
    </testcase>
    <testcase classname="relu" name="wrong">
      <failure message="incorrect: `output` is wrong on the problem's own inputs (default): 1,012 of 2,048 elements are beyond the limit, and the error as a whole is 1.1 (limit 0.0001). The worst, at [23, 33], is 3.06465 where 0 is expected." />
    </testcase>
  </testsuite>
</testsuites>
