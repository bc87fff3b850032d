//go:build !purego

package kernel

import "testing"

// The other tests run the widest assembly that the CPU has.
func TestAVX2(t *testing.T) {
	if vectorBytes != 64 {
		t.Skip("the CPU has no AVX-512")
	}
	defer func() { vectorBytes = 64 }()
	vectorBytes = 32
	t.Run("Run", TestRunMatchesLoop)
	t.Run("Probe", TestProbeMatchesLoop)
}
