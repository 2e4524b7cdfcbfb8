<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="evalship">
<testsuite name="shop" tests="13" failures="3" errors="0" skipped="0" time="TIME">
<testcase classname="shop" name="verdict" time="TIME"><failure message="Level overall, but the gate fails: 2 broke, 1 fixed">2 cases passed in the baseline, but failed again and again today.
Changed since the baseline: the prompt.
To try a fix: evalship run evals/shop.eval.yaml --no-cache --only=f3e395dfbb45 --only=3b2a647378cb
To accept it (`--reason` says why): evalship baseline evals/shop.eval.yaml --update --accept
Score 83.3% on 12 cases; the baseline has 91.7%, and under 75% is too low.
Fixed (1): Ticket 0 [04b59cb65791]
24 calls · cost $0.00034 · latency p50 TIME, p95 TIME · took TIME</failure></testcase>
<testcase classname="shop" name="04b59cb65791: Ticket 0" time="TIME"/>
<testcase classname="shop" name="f3e395dfbb45: Ticket 1" time="TIME"><failure message="broke, passed 5/5 → 0/5: equals: expected &quot;billing&quot;, got &quot;returns&quot;">✗ Ticket 1  [f3e395dfbb45] broke, passed 5/5 → 0/5
  expected  billing
  got       returns
  why       equals: expected &quot;billing&quot;, got &quot;returns&quot;</failure></testcase>
<testcase classname="shop" name="3b2a647378cb: Ticket 2" time="TIME"><failure message="broke, passed 5/5 → 0/5: one_of: &quot;I cannot say&quot; is not one of &quot;delivery&quot;, &quot;billing&quot;, &quot;returns&quot;; equals: expected &quot;returns&quot;, got &quot;I cannot say&quot;">✗ Ticket 2  [3b2a647378cb] broke, passed 5/5 → 0/5
  expected  returns
  got       I cannot say
  why       one_of: &quot;I cannot say&quot; is not one of &quot;delivery&quot;, &quot;billing&quot;, &quot;returns&quot;; equals: expected &quot;returns&quot;, got &quot;I cannot say&quot;</failure></testcase>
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
