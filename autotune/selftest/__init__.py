"""`autotune selftest` runs each searched knob, off and on, in real trials of a tiny job."""
