<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="evalship">
<testsuite name="shop" tests="13" failures="0" errors="0" skipped="1" time="TIME">
<testcase classname="shop" name="verdict" time="TIME"/>
<testcase classname="shop" name="04b59cb65791: Ticket 0" time="TIME"><skipped message="no regression: equals: expected &quot;delivery&quot;, got &quot;billing&quot;">✗ Ticket 0  [04b59cb65791] no regression
  expected  delivery
  got       billing
  why       equals: expected &quot;delivery&quot;, got &quot;billing&quot;</skipped></testcase>
<testcase classname="shop" name="f3e395dfbb45: Ticket 1" time="TIME"/>
<testcase classname="shop" name="3b2a647378cb: Ticket 2" time="TIME"/>
<testcase classname="shop" name="f8258cf31ba6: Ticket 3" time="TIME"/>
<testcase classname="shop" name="f190ae96ca70: Ticket 4" time="TIME"/>
<testcase classname="shop" name="6bed006eca14: Ticket 5" time="TIME"/>
<testcase classname="shop" name="cccf2783e167: Ticket 6" time="TIME"/>
<testcase classname="shop" name="370b279dd79e: Ticket 7" time="TIME"/>
<testcase classname="shop" name="774c3b215e52: Ticket 8" time="TIME"/>
<testcase classname="shop" name="6ca9a65436ed: Ticket 9" time="TIME"/>
<testcase classname="shop" name="d02ddda4fb2b: Ticket 10" time="TIME"/>
<testcase classname="shop" name="b2d1a5390ba7: Ticket 11" time="TIME"/>
</testsuite>
</testsuites>
