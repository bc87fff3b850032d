package kernel

import "unsafe"

// bypassBytes is the least that is worth a fence.
const bypassBytes = 4 << 10

// CopyPastCache is copy, for slices that do not overlap and a dst that this core will not read soon. It spares
// fetching dst only to overwrite it, which is slowest if another core or a device has read it since.
func CopyPastCache(dst, src []byte) int {
	count := min(len(dst), len(src))
	if count < bypassBytes {
		return copy(dst, src)
	}
	done := copy(dst[:-uintptr(unsafe.Pointer(&dst[0]))%cacheLine], src)
	done += streamLines(dst[done:count], src[done:count])
	copy(dst[done:], src[done:])
	return count
}

const cacheLine = 64
