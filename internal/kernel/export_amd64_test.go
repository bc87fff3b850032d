//go:build !purego

package kernel

// Widths lists the vector widths in bytes that this CPU can run.
func Widths() []int { return []int{32, 64}[:widestVector()/32] }

// AtWidth runs do with one width of assembly, or with the plain loops alone for 0.
func AtWidth(bytes int, do func()) {
	defer func() { vectorBytes = widestVector() }()
	vectorBytes = bytes
	do()
}
