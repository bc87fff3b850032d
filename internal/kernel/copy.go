package kernel

import "unsafe"

const (
	cacheLine = 64
	// bulkBytes is the least that is worth a fence.
	bulkBytes = 4 << 10
)

// CopyPastCache is copy, for a dst that does not overlap src and that this core will not read soon. It spares fetching
// dst only to overwrite it, which is slowest if another core or a device has read it since.
func CopyPastCache(dst, src []byte) int {
	count := min(len(dst), len(src))
	if count < bulkBytes {
		return copy(dst, src)
	}
	done := copy(dst[:-uintptr(unsafe.Pointer(&dst[0]))%cacheLine], src)
	done += streamLines(dst[done:count], src[done:count])
	copy(dst[done:], src[done:])
	return count
}
