package s3

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"path"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"
)

const (
	// formatDir holds the sessions of formats 1 and 2.
	formatDir = "v1/"
	// A release that knows only format 1 refuses a prefix that has anything in markDir.
	markDir  = "v2/"
	headsDir = formatDir + "heads/"

	checksumSize    = 8
	frameHeaderSize = 5
	maxFrameData    = 32 << 20
	// partBytes, with a checksum, fills the largest pooled buffer.
	partBytes = 4<<20 - checksumSize
	// maxTombstoneBytes tells the head of a deleted session in a listing. Any other is longer.
	maxTombstoneBytes = 64
	// leastRecordBytes is what even the smallest record counts as, so that retention bounds the objects too.
	leastRecordBytes = 4096
)

var le = binary.LittleEndian

func logDir(name string) string   { return formatDir + "log/" + name + "/" }
func partsDir(name string) string { return formatDir + "parts/" + name + "/" }

// order begins the names of an entry's objects. All those of older entries sort after it.
func order(seq uint64) string { return fmt.Sprintf("%016x", ^seq) }

func entryName(seq uint64) string { return fmt.Sprintf("%s-%d", order(seq), seq) }

// seqOf returns the entry that an object belongs to, or 0 if it is none of ours.
func seqOf(name string) uint64 {
	digits, _, _ := strings.Cut(name, "-")
	inverse, err := strconv.ParseUint(digits, 16, 64)
	if err != nil || !strings.HasPrefix(name, entryName(^inverse)) {
		return 0
	}
	return ^inverse
}

// blob is the parts of one attempt at a record or a snapshot.
type blob struct {
	Seq   uint64 `json:"seq"`
	Nonce string `json:"nonce"`
	Parts int    `json:"parts,omitzero"`
}

// stem begins the names of the parts.
func (b blob) stem() string { return entryName(b.Seq) + "-" + b.Nonce + "-" }

func (b blob) partKey(session string, index int) string {
	return fmt.Sprintf("%s%s%06d", partsDir(session), b.stem(), index)
}

// head is all of a session that changes.
type head struct {
	// Floor is the oldest entry that pruning has not been allowed to remove. It never falls.
	Floor uint64 `json:"floor"`
	// Owner names the one log that may change the head. Only a deleted session has none.
	Owner string `json:"owner,omitzero"`
	// Born is the session's first entry, if that is known: a head of format 1 does not say.
	Born uint64 `json:"born,omitzero"`
	// Revision keeps an owner's heads, and so their ETags, apart.
	Revision uint64 `json:"revision,omitzero"`
	// Last is an entry that was committed, and through which Snapshots has all the bases.
	Last      uint64     `json:"last,omitzero"`
	Snapshots []snapshot `json:"snapshots,omitzero"`
	// Shift is added to the session's own numbers, to place a copy above all that its name has held.
	Shift uint64 `json:"shift,omitzero"`
	// Backup says that Last is the last entry. Any past it belong to a backup that is under way, or was broken off.
	Backup bool `json:"backup,omitzero"`
}

// born returns the number under which the session's objects lie. A new session's is the floor that it found.
func (h *head) born() uint64 {
	if h.Owner == "" {
		return h.Floor
	}
	return h.Born
}

// claim names the owner, and keeps the place of a new session's objects.
func (h *head) claim(owner string) { h.Born, h.Owner = h.born(), owner }

type snapshot struct {
	blob
	Step  uint64 `json:"step"`
	Bytes int64  `json:"bytes"`
	// Checksum is unset in format 1.
	Checksum uint64 `json:"checksum,omitzero"`
	// Position is that of the entry at Seq.
	Position int64 `json:"position"`
	// Through ends the run of records after the snapshot. It is 0 while that goes on to the last entry.
	Through uint64 `json:"through,omitzero"`
}

// entry describes a commit. Unless it is a base or a deletion, it is a record.
type entry struct {
	blob
	// Position is the size of all records up to and with this one.
	Position int64     `json:"position"`
	Summary  []byte    `json:"summary,omitzero"`
	Note     []byte    `json:"note,omitzero"`
	Base     *snapshot `json:"base,omitzero"`
	Deletion bool      `json:"deletion,omitzero"`
}

func checksum(key string, data []byte) uint64 {
	return xxh3.HashSeed(data, xxh3.HashString(path.Base(key)))
}

// seal appends the checksum of the bytes from an offset on.
func seal(key string, data []byte, from int) []byte {
	return le.AppendUint64(data, checksum(key, data[from:]))
}

// unseal returns the bytes before a checksum, if it is theirs.
func unseal(key string, object []byte) ([]byte, bool) {
	end := len(object) - checksumSize
	if end < 0 || le.Uint64(object[end:]) != checksum(key, object[:end]) {
		return nil, false
	}
	return object[:end], true
}

func marshal[T head | entry](value *T) []byte {
	encoded, _ := json.Marshal(value) // These types always can be.
	return encoded
}

func encodeHead(key string, h *head) []byte { return seal(key, marshal(h), 0) }

func decodeHead(key string, object []byte) (h head, ok bool) {
	encoded, ok := unseal(key, object)
	ok = ok && json.Unmarshal(encoded, &h) == nil
	return h, ok
}

// encodeEntry appends to rest, the bytes that are in no part.
func encodeEntry(key string, e *entry, rest []byte) []byte {
	object, description := seal(key, rest, 0), marshal(e)
	return seal(key, le.AppendUint32(append(object, description...), uint32(len(description))), len(object))
}

// describedBytes returns how much of its end an entry's description takes, going by those last bytes.
func describedBytes(object []byte) int {
	const trailer = 4 + checksumSize
	if len(object) < trailer {
		return trailer
	}
	return int(le.Uint32(object[len(object)-trailer:])) + trailer
}

// decodeEntry reads the end of an entry, and returns what precedes it.
func decodeEntry(key string, object []byte) (e *entry, before []byte, ok bool) {
	start := len(object) - describedBytes(object)
	if start < 0 {
		return nil, nil, false
	}
	description, ok := unseal(key, object[start:])
	e = &entry{}
	return e, object[:start], ok && json.Unmarshal(description[:len(description)-4], e) == nil
}
