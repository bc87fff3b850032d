package kernel

import "unsafe"

const (
	cacheLine = 64
	// bulkBytes is the least that is worth prefetching, or a fence.
	bulkBytes = 4 << 10
)

// Copy is copy, for slices that do not overlap and a src that is not in this core's cache. The built-in one does not
// prefetch.
func Copy(dst, src []byte) int { return copyBulk(dst, src, false) }

// CopyPastCache is Copy for a dst that this core will not read soon. It spares fetching dst only to overwrite it,
// which is slowest if another core or a device has read it since.
func CopyPastCache(dst, src []byte) int { return copyBulk(dst, src, true) }

func copyBulk(dst, src []byte, pastCache bool) int {
	count := min(len(dst), len(src))
	if count < bulkBytes {
		return copy(dst, src)
	}
	done := copy(dst[:-uintptr(unsafe.Pointer(&dst[0]))%cacheLine], src)
	done += copyLines(dst[done:count], src[done:count], pastCache)
	copy(dst[done:], src[done:])
	return count
}
