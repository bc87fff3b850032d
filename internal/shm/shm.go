// Package shm shares memory between a server and a client of the same user on one Linux machine.
//
// For steps the server creates the memory, and for saves the client does. Either seals its size, and hands its
// descriptor over a socket that the server names. The client names nothing, and neither side can shrink the memory
// under the other.
package shm

import "sync/atomic"

const (
	// hugePage is how much a touch of one byte can bring into a process.
	hugePage = 2 << 20
	// residentBytes is how much of all lent regions together Use leaves in this process, and leastResident of each.
	residentBytes = 48 << 20
	leastResident = 4 << 20
)

// loans counts the regions that this process has been lent.
var loans atomic.Int64

// Region is mapped memory, which the other side may change at any moment.
type Region struct {
	Bytes []byte
	// Size is that of the memory. Bytes may go on to the end of its last page.
	Size  int64
	close func()
	// used counts the huge pages that Use has handed out, and lastUsed is one more than the number of the last.
	used, lastUsed int64
}

// Use returns a range that lies inside the region. It keeps a large region from counting as this process's memory
// all at once, and is for one goroutine at a time.
func (r *Region) Use(offset, length int64) []byte {
	allowed := residentShare()
	if r.Size > allowed && length > 0 {
		first, end := offset/hugePage, (offset+length-1)/hugePage+1
		if first+1 == r.lastUsed {
			first++
		}
		r.used, r.lastUsed = r.used+end-first, end
		if r.used*hugePage > allowed {
			r.forget()
			r.used = end - first
		}
	}
	return r.Bytes[offset:][:length]
}

// Rest follows the last use of a region for now. A small one stays at hand.
func (r *Region) Rest() {
	if r != nil && r.Size > residentShare() {
		r.forget()
		r.used = 0
	}
}

func residentShare() int64 { return max(residentBytes/max(loans.Load(), 1), leastResident) }

// Holds reports whether a range lies inside the region.
func (r *Region) Holds(offset uint64, length int64) bool {
	return offset <= uint64(r.Size) && length <= r.Size-int64(offset)
}

// Loan is memory that a client has been asked for.
type Loan struct {
	region atomic.Pointer[Region]
	stop   func()
}

// Region returns nil until the memory has come. The loan may be nil.
func (l *Loan) Region() *Region {
	if l == nil {
		return nil
	}
	return l.region.Load()
}

// Close unmaps the memory, and takes no more. The loan may be nil.
func (l *Loan) Close() {
	if l != nil {
		l.stop()
		loans.Add(-1)
		l.region.Swap(nil).Close()
	}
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
