<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="evalship">
<testsuite name="shop" tests="6" failures="2" errors="0" skipped="0" time="TIME">
<testcase classname="shop" name="04b59cb65791 #1: Ticket 0" time="TIME"><failure message="wrong_answer: equals: expected &quot;delivery&quot;, got &quot;billing&quot;">✗ Ticket 0  [04b59cb65791] wrong_answer
  expected  delivery
  got       billing
  why       equals: expected &quot;delivery&quot;, got &quot;billing&quot;</failure></testcase>
<testcase classname="shop" name="04b59cb65791 #2: Ticket 0" time="TIME"><failure message="wrong_answer: equals: expected &quot;delivery&quot;, got &quot;billing&quot;">✗ Ticket 0  [04b59cb65791] wrong_answer
  expected  delivery
  got       billing
  why       equals: expected &quot;delivery&quot;, got &quot;billing&quot;</failure></testcase>
<testcase classname="shop" name="f3e395dfbb45 #1: Ticket 1" time="TIME"/>
<testcase classname="shop" name="f3e395dfbb45 #2: Ticket 1" time="TIME"/>
<testcase classname="shop" name="3b2a647378cb #1: Ticket 2" time="TIME"/>
<testcase classname="shop" name="3b2a647378cb #2: Ticket 2" time="TIME"/>
</testsuite>
</testsuites>
