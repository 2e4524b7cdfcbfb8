<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="evalship">
<testsuite name="shop" tests="12" failures="4" errors="1" skipped="0" time="TIME">
<system-out>Causes of 5 failures
  2  &quot;delivery&quot; taken for &quot;billing&quot;
     e.g. Ticket 0 → billing  [04b59cb65791]
     next: say in the prompt what tells the two apart, with an example of each
  … and 3 with no shared cause</system-out>
<testcase classname="shop" name="04b59cb65791: Ticket 0" time="TIME"><failure message="wrong_answer: equals: expected &quot;delivery&quot;, got &quot;billing&quot;">✗ Ticket 0  [04b59cb65791] wrong_answer
  expected  delivery
  got       billing
  why       equals: expected &quot;delivery&quot;, got &quot;billing&quot;</failure></testcase>
<testcase classname="shop" name="f3e395dfbb45: Ticket 1" time="TIME"/>
<testcase classname="shop" name="3b2a647378cb: Ticket 2" time="TIME"/>
<testcase classname="shop" name="f8258cf31ba6: Ticket 3" time="TIME"><failure message="wrong_answer: equals: expected &quot;delivery&quot;, got &quot;billing&quot;">✗ Ticket 3  [f8258cf31ba6] wrong_answer
  expected  delivery
  got       billing
  why       equals: expected &quot;delivery&quot;, got &quot;billing&quot;</failure></testcase>
<testcase classname="shop" name="f190ae96ca70: Ticket 4" time="TIME"><failure message="invalid_output: one_of: &quot;No &lt;idea&gt; &amp; `none`&quot; is not one of &quot;delivery&quot;, &quot;billing&quot;, &quot;returns&quot;; equals: expected &quot;billing&quot;, got &quot;No &lt;idea&gt; &amp; `none`&quot;">✗ Ticket 4  [f190ae96ca70] invalid_output
  expected  billing
  got       No &lt;idea&gt; &amp; `none`
  why       one_of: &quot;No &lt;idea&gt; &amp; `none`&quot; is not one of &quot;delivery&quot;, &quot;billing&quot;, &quot;returns&quot;; equals: expected &quot;billing&quot;, got &quot;No &lt;idea&gt; &amp; `none`&quot;</failure></testcase>
<testcase classname="shop" name="6bed006eca14: Ticket 5" time="TIME"><failure message="truncated: the reply was cut off (finish reason: length)">✗ Ticket 5  [6bed006eca14] truncated
  expected  returns
  got       ret
  why       the reply was cut off (finish reason: length)</failure></testcase>
<testcase classname="shop" name="cccf2783e167: Ticket 6" time="TIME"/>
<testcase classname="shop" name="370b279dd79e: Ticket 7" time="TIME"><error message="provider_error: HTTP 503: overloaded">✗ Ticket 7  [370b279dd79e] provider_error
  why       HTTP 503: overloaded</error></testcase>
<testcase classname="shop" name="774c3b215e52: Ticket 8" time="TIME"/>
<testcase classname="shop" name="6ca9a65436ed: Ticket 9" time="TIME"/>
<testcase classname="shop" name="d02ddda4fb2b: Ticket 10" time="TIME"/>
<testcase classname="shop" name="b2d1a5390ba7: Ticket 11" time="TIME"/>
</testsuite>
</testsuites>
