package local

import (
	"encoding/binary"
	"fmt"
	"regexp"
	"strconv"

	"github.com/zeebo/xxh3"

	"github.com/optstate/optstate/server/store"
)

const (
	sealMagic   = "OPTSLOG1"
	sealFields  = 56
	firstRecord = 2 * blockSize

	segmentExtension  = ".log"
	snapshotExtension = ".safetensors"

	frameHeaderSize = 16
	markLabelSize   = 16
	maxFrameData    = 32 << 20
)

// The kinds of frame.
const (
	beginFrame byte = iota + 1
	dataFrame
	commitFrame
)

var le = binary.LittleEndian

// seal says how far a segment is known to be durable.
type seal struct {
	salt, first uint64
	// last is first-1 while there is no record.
	last uint64
	// end and chain are where the next record begins, and what it continues from.
	end     int64
	chain   uint64
	summary []byte
}

func (s seal) encode(block []byte) {
	clear(block)
	fields := block[:copy(block, sealMagic)]
	for _, field := range [...]uint64{s.salt, s.first, s.last, uint64(s.end), s.chain, uint64(len(s.summary))} {
		fields = le.AppendUint64(fields, field)
	}
	copy(block[sealFields:], s.summary)
	le.PutUint64(block[blockSize-8:], xxh3.Hash(block[:blockSize-8]))
}

func decodeSeal(block []byte) (seal, bool) {
	field := func(i int) uint64 { return le.Uint64(block[8*i:]) }
	s := seal{salt: field(1), first: field(2), last: field(3), end: int64(field(4)), chain: field(5)}
	if string(block[:8]) != sealMagic || le.Uint64(block[blockSize-8:]) != xxh3.Hash(block[:blockSize-8]) ||
		field(6) > store.MaxSummary || s.end < firstRecord {
		return seal{}, false
	}
	s.summary = append(s.summary, block[sealFields:][:field(6)]...)
	return s, true
}

type frameHeader [frameHeaderSize]byte

// newFrameHeader describes a frame that follows one with the given chain.
func newFrameHeader(previous uint64, kind byte, label, data []byte) frameHeader {
	header := frameHeader{kind, byte(len(label))}
	le.PutUint32(header[4:], uint32(len(data)))
	hashed := le.AppendUint64(make([]byte, 0, 64), previous)
	hashed = le.AppendUint64(append(hashed, header[:8]...), xxh3.Hash(data))
	le.PutUint64(header[8:], xxh3.Hash(append(hashed, label...)))
	return header
}

func (h *frameHeader) kind() byte     { return h[0] }
func (h *frameHeader) labelSize() int { return int(h[1]) }
func (h *frameHeader) dataSize() int  { return int(le.Uint32(h[4:])) }
func (h *frameHeader) chain() uint64  { return le.Uint64(h[8:]) }

// markLabel is the label of a begin or commit frame.
func markLabel(seq, value uint64) []byte {
	return le.AppendUint64(le.AppendUint64(make([]byte, 0, markLabelSize), seq), value)
}

// snapshotFile is a snapshot as its file name describes it.
type snapshotFile struct {
	seq, step, checksum uint64
	size                int64
}

var (
	segmentPattern  = regexp.MustCompile(`^([0-9]{16})\.log$`)
	snapshotPattern = regexp.MustCompile(`^([0-9]{16})-step([0-9]{1,19})-([0-9a-f]{16})\.safetensors$`)
)

func segmentName(first uint64) string { return fmt.Sprintf("%016d.log", first) }

func (s snapshotFile) name() string {
	return fmt.Sprintf("%016d-step%d-%016x.safetensors", s.seq, s.step, s.checksum)
}

func parseSegmentName(name string) (first uint64, ok bool) {
	match := segmentPattern.FindStringSubmatch(name)
	if match == nil {
		return 0, false
	}
	return parseMatched(match[1], 10), true
}

func parseSnapshotName(name string) (snapshotFile, bool) {
	match := snapshotPattern.FindStringSubmatch(name)
	if match == nil {
		return snapshotFile{}, false
	}
	return snapshotFile{
		seq: parseMatched(match[1], 10), step: parseMatched(match[2], 10), checksum: parseMatched(match[3], 16),
	}, true
}

func parseMatched(digits string, base int) uint64 {
	value, _ := strconv.ParseUint(digits, base, 64) // The patterns admit only numbers that fit.
	return value
}
