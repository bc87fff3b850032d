package optimizer_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/zeebo/xxh3"

	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
)

var benchmarkSizes = []struct {
	name   string
	length int
}{{"1k", 1_000}, {"1M", 1_000_000}, {"25M", 25_000_000}}

// BenchmarkStep times one float32 update: in place, to a spare copy, and to a spare
// copy in the 512 KiB chunks of a stream, which stay on one core.
func BenchmarkStep(b *testing.B) {
	for _, size := range benchmarkSizes {
		b.Run(size.name, func(b *testing.B) {
			gradient := noise[float32](rand.New(rand.NewPCG(1, 1)), size.length)
			for _, rule := range optimizer.Rules() {
				b.Run(string(rule), func(b *testing.B) { benchmarkRule(b, rule, gradient) })
			}
		})
	}
}

func benchmarkRule(b *testing.B, rule optimizer.Rule, gradient []float32) {
	s, err := optimizer.New(rule, typical(rule), gradient)
	require.NoError(b, err)
	measure := func(name string, step func([]float32) (optimizer.SquaredNorms, error)) {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for range 2 { // allocate the slots and touch their pages
				_, err := step(gradient)
				require.NoError(b, err)
			}
			for b.Loop() {
				if _, err := step(gradient); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
	measure("in-place", s.StepInPlace)
	measure("spare", s.Step)

	var src, dst optimizer.Slots[float32]
	measure("spare-in-chunks", func(gradient []float32) (optimizer.SquaredNorms, error) {
		if src.Parameters == nil {
			src, dst = zeroSlots[float32](len(gradient)), zeroSlots[float32](len(gradient))
		}
		src, dst = dst, src
		u := rule.Plan(s.Hyperparameters, optimizer.Progress{Updates: 9,
			HasVelocity: true}).ForModelSize(4 * int64(len(gradient)))
		return applyInChunks(u, dst, src, gradient, 128<<10)
	})
}

func BenchmarkProbe(b *testing.B) {
	for _, size := range benchmarkSizes {
		b.Run(size.name, func(b *testing.B) {
			rng := rand.New(rand.NewPCG(1, 1))
			probe, x, v := noise[float32](rng, size.length), noise[float32](rng, size.length),
				noise[float32](rng, size.length)
			for b.Loop() {
				optimizer.Probe(probe, x, v, 0.9)
			}
		})
	}
}

// BenchmarkChunksOnCores does to each chunk what a server does: it updates it, hashes it twice, and copies it for
// the log.
func BenchmarkChunksOnCores(b *testing.B) {
	const n, chunk = 25_000_000, 128 << 10
	array := func() []float32 { return slices.Repeat([]float32{1}, n) }
	src := optimizer.Slots[float32]{Parameters: array(), Velocity: array(), SecondMoment: array()}
	dst := optimizer.Slots[float32]{Parameters: array(), Velocity: array(), SecondMoment: array()}
	gradient, kept, log := array(), make([]float32, chunk), array()
	for _, rule := range []optimizer.Rule{optimizer.SGD, optimizer.AdamW} {
		for cores := 1; cores <= kernel.Cores(); cores *= 2 {
			u := rule.Plan(typical(rule), optimizer.Progress{HasVelocity: true}).ForModelSize(4 * n).OnCores(cores)
			b.Run(fmt.Sprintf("%s/%d", rule, cores), func(b *testing.B) {
				for b.Loop() {
					for at := 0; at+chunk <= n; at += chunk {
						cut := func(s optimizer.Slots[float32]) optimizer.Slots[float32] {
							end := at + chunk
							return optimizer.Slots[float32]{
								Parameters: s.Parameters[at:end], Velocity: s.Velocity[at:end],
								SecondMoment: s.SecondMoment[at:end],
							}
						}
						copy(kept, gradient[at:])
						if _, err := optimizer.Apply(u, cut(dst), cut(src), kept); err != nil {
							b.Fatal(err)
						}
						xxh3.Hash(tensor.Bytes(kept))
						xxh3.Hash(tensor.Bytes(kept))
						kernel.CopyPastCache(tensor.Bytes(log[at:]), tensor.Bytes(kept))
					}
				}
			})
		}
	}
}
