// Package machine decides when a round closes, with which contributions, and what each worker is told. It has no
// clock, lock, goroutine or I/O: events and the time go in, and Decide says what to do.
//
// A contribution is an Entry, and passes through these phases:
//
//	arriving ─Complete→ queued ─Decide→ admitted ─Stored→ answered
//
// It can get its Verdict in any of them, and gets exactly one. Queued entries are admitted one at a time, in their
// order, so that a round takes no more of them than it needs to close.
//
// A Plan names the entries of one step and how they are weighed. There is at most one at a time:
//
//	Start → Seal → Stored or Failed    the round closes
//	Start → Abandon → Wasted           a draft came to nothing
//
// A draft is a plan that is started while some of its entries still arrive, so that the result can travel down while
// they come up. It is sealed only if it equals the plan that the complete entries lead to, so drafts change no result.
//
// Nothing is admitted or judged while a plan is sealed or abandoned, or between Pause and Resume. The caller changes
// the session's members only when the machine is paused and Idle.
package machine
