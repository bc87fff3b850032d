"""Sessions without a rule, which advance by saves. Nothing here knows a framework.

A save is copied once, into `staging`, which lies in a `region` that a server on this host can read. `streams` moves
it to and from the server. `saver` does that in the background, at the iterations that `pacing` and `signals` choose.
"""

NO_RULE = "none"
"""The rule of such a session, as the server names it."""
