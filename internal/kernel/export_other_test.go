//go:build !amd64 || purego

package kernel

func Widths() []int { return []int{0} }

func AtWidth(_ int, do func()) { do() }
