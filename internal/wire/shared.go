package wire

import (
	pb "github.com/optstate/optstate/gen/optstate/v1"
)

// MinExtent is the least shared memory that a message may lend.
const MinExtent = 4 << 10

// sharing is a Packer's place in shared memory.
type sharing struct {
	region []byte
	borrow func() (*pb.Extent, error)
	// extent is where the pending chunks lie, and filled is how much of it they take.
	extent *pb.Extent
	filled int
}

// Share puts the values of later chunks in shared memory. Each message takes one extent from borrow, which must
// lie within the region and be at least MinExtent long.
func (p *Packer) Share(region []byte, borrow func() (*pb.Extent, error)) {
	p.shared = &sharing{region: region, borrow: borrow}
}

// CanPlace reports whether the pending message can take a chunk of so many bytes whole.
func (p *Packer) CanPlace(bytes int) bool { return bytes <= p.limit() && p.used < p.limit() }

// Place adds a chunk that already lies in the extent that is in use or comes next, after the pending ones.
func (p *Packer) Place(chunk *pb.Chunk) error {
	s, place := p.shared, chunk.GetShared()
	_, err := s.room()
	s.filled = wholeLines(int(place.GetOffset() + place.GetLength() - s.extent.GetOffset()))
	p.append(chunk)
	return err
}

// Extent returns the extent of the message that is being sent, or nil.
func (p *Packer) Extent() *pb.Extent {
	if p.shared == nil {
		return nil
	}
	return p.shared.extent
}

// SharedBytes returns how much of that extent is filled.
func (p *Packer) SharedBytes() int {
	if p.Extent() == nil {
		return 0
	}
	return p.shared.filled
}

func (s *sharing) room() (room int, err error) {
	if s.extent == nil {
		s.extent, err = s.borrow()
		s.filled = 0
	}
	return max(0, int(s.extent.GetLength())-s.filled), err
}

// next returns the memory in which the next chunk will lie.
func (s *sharing) next(size int) []byte {
	if size == 0 {
		return nil
	}
	return s.region[int(s.extent.GetOffset())+s.filled:][:size]
}

// place moves a chunk's data to the extent, unless it was written there.
func (s *sharing) place(chunk *pb.Chunk) {
	data := chunk.GetData()
	if len(data) == 0 {
		return
	}
	if home := s.next(len(data)); &home[0] != &data[0] {
		copy(home, data)
	}
	chunk.Data, chunk.Shared = nil, &pb.Extent{
		Offset: s.extent.GetOffset() + uint32(s.filled), Length: uint32(len(data)),
	}
	s.filled += wholeLines(len(data))
}

func wholeLines(bytes int) int { return (bytes + cacheLine - 1) &^ (cacheLine - 1) }

// Budget tells beforehand whether runs are sure to fit one message with one extent.
type Budget struct{ limit, shared, inline int }

// Budget starts with what is left of the pending message, whose extent is the one given unless it has one.
func (p *Packer) Budget(extent *pb.Extent) Budget {
	b := Budget{limit: p.limit(), shared: int(extent.GetLength()), inline: p.limit() - p.used}
	if p.Extent() != nil {
		b.shared = int(p.Extent().GetLength()) - p.shared.filled
	}
	return b
}

// Spend counts a run, and reports whether all so far fit.
func (b *Budget) Spend(tensor string, bytes int64) bool {
	b.shared -= wholeLines(int(bytes))
	b.inline -= (int(bytes)/(b.limit/2) + 1) * (len(tensor) + chunkOverhead)
	return b.shared >= 0 && b.inline > 0
}
