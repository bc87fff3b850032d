// Package optimizer implements optstate's update rules as pure functions of
// explicit state, in float32 and float64. It uses no files, network or clock.
//
// A rule is one recurrence with one rounding order: the same inputs give the
// same bits on every CPU, with any number of cores, and however a tensor is cut
// into chunks. Each [Rule] constant gives its equations.
//
// [State] is the simple way in: it owns one tensor and steps it. Callers that
// own the memory themselves resolve a step with [Rule.Plan] and run it, a chunk
// at a time if they like, with [Apply].
package optimizer
