<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="evalship">
<testsuite name="shop" tests="13" failures="0" errors="5" skipped="0" time="TIME">
<testcase classname="shop" name="verdict" time="TIME"><error message="Unmeasured: 4 unanswered">Unanswered cases decide the verdict, so this run proves nothing.
4 provider_error: check base_url and the provider&#x27;s status, or add a second model
Once that is put right: evalship gate evals/shop.eval.yaml
Score 66.7% on 12 cases; the baseline has 100%, and under 83.3% is too low.
Unanswered (4): Ticket 0 [04b59cb65791], Ticket 1 [f3e395dfbb45], Ticket 2 [3b2a647378cb], …
12 calls · cost $0.00011 · latency p50 TIME, p95 TIME · took TIME</error></testcase>
<testcase classname="shop" name="04b59cb65791: Ticket 0" time="TIME"><error message="unanswered: HTTP 503: overloaded">✗ Ticket 0  [04b59cb65791] unanswered
  why       HTTP 503: overloaded</error></testcase>
<testcase classname="shop" name="f3e395dfbb45: Ticket 1" time="TIME"><error message="unanswered: HTTP 503: overloaded">✗ Ticket 1  [f3e395dfbb45] unanswered
  why       HTTP 503: overloaded</error></testcase>
<testcase classname="shop" name="3b2a647378cb: Ticket 2" time="TIME"><error message="unanswered: HTTP 503: overloaded">✗ Ticket 2  [3b2a647378cb] unanswered
  why       HTTP 503: overloaded</error></testcase>
<testcase classname="shop" name="f8258cf31ba6: Ticket 3" time="TIME"><error message="unanswered: HTTP 503: overloaded">✗ Ticket 3  [f8258cf31ba6] unanswered
  why       HTTP 503: overloaded</error></testcase>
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
