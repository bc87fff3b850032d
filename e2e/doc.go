// Package e2e tests the optstate binary from outside, as real processes that are killed and cut off.
//
// OPTSTATE_LONG=1 runs more and larger cases from a random seed, and OPTSTATE_SEED repeats one.
package e2e
