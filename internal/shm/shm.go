// Package shm shares memory between a server and a client of the same user on one Linux machine.
//
// The server creates the memory, seals its size, and hands its descriptor over a socket that it names. The client
// names nothing, and neither side can shrink the memory under the other.
package shm

// Region is mapped memory, which the other side may change at any moment.
type Region struct {
	Bytes []byte
	close func()
}

// Slice returns a range of the region, or false if that is not inside it. The region may be nil.
func (r *Region) Slice(offset, length uint32) ([]byte, bool) {
	if r == nil || uint64(offset)+uint64(length) > uint64(len(r.Bytes)) {
		return nil, false
	}
	return r.Bytes[offset:][:length], true
}

// Close unmaps the region, which may be nil. Any later use of its bytes crashes the process.
func (r *Region) Close() {
	if r != nil {
		r.close()
	}
}
