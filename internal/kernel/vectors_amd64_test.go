//go:build !purego

package kernel

import "testing"

// The other tests run the widest assembly that the CPU has.
func TestNarrowerVectors(t *testing.T) {
	widest := vectorBytes
	defer func() { vectorBytes = widest }()
	for name, width := range map[string]int{"AVX2": 32, "none": 0} {
		if width < widest {
			vectorBytes = width
			t.Run(name+"/Run", TestRunMatchesLoop)
			t.Run(name+"/Probe", TestProbeMatchesLoop)
		}
	}
}
