// Package transfer copies all that a session has stored from one store to another, as a stream of bytes. It moves
// snapshots, records and objects as they are, and so needs no memory for a state.
//
// A stream is the following, where a text is a uvarint length and that many bytes:
//
//	"OPTSCPY1"
//	text: an Inventory
//	the bytes of each object that is not held
//	for each snapshot: its bytes unless it is held, then each record after it that is not
//	the XXH3-64 of all that, little-endian
//
// A record is, for each frame, the byte 1, its label and its data as texts, and then the byte 0 and its note as a text.
package transfer

import (
	"encoding/binary"
	"slices"

	"github.com/zeebo/xxh3"
	"google.golang.org/protobuf/proto"

	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/store"
)

const (
	magic = "OPTSCPY1"
	// stampRecords is how far back a stamp looks for a note that has a time.
	stampRecords = 64
	// maxOfferBytes keeps an offer within a message. The objects that do not fit are copied again.
	maxOfferBytes = 3 << 20
)

// Inventory lists what a session holds.
type Inventory = storagev1.Inventory

// list returns what a log holds up to an entry. An object is listed if wanted, which may be nil, says so.
func list(log store.Log, last uint64, wanted func(object string) bool) (*Inventory, error) {
	inventory := &Inventory{}
	snapshots := slices.DeleteFunc(log.Snapshots(), func(s store.Snapshot) bool { return s.Seq > last })
	for i, s := range snapshots {
		through := min(s.Through, last)
		if i+1 < len(snapshots) {
			through = min(through, snapshots[i+1].Seq)
		}
		inventory.Snapshots = append(inventory.Snapshots, &storagev1.CopiedSnapshot{
			Seq: s.Seq, Step: s.Step, Through: through, Bytes: uint64(s.Bytes), Checksum: s.Checksum,
		})
	}
	objects, err := log.Objects().List()
	for _, object := range objects {
		if wanted == nil || wanted(object.Name) {
			inventory.Objects = append(inventory.Objects,
				&storagev1.CopiedObject{Name: object.Name, Bytes: uint64(object.Bytes)})
		}
	}
	return inventory, err
}

func lastOf(inventory *Inventory) uint64 {
	if snapshots := inventory.GetSnapshots(); len(snapshots) > 0 {
		return snapshots[len(snapshots)-1].GetThrough()
	}
	return 0
}

// Offer tells a sender what a backup holds up to its last entry.
func Offer(backup store.Log, last uint64) ([]byte, error) {
	inventory, err := list(backup, last, nil)
	if err != nil {
		return nil, err
	}
	inventory.Stamp = stamp(backup, inventory, lastRecord(inventory))
	for proto.Size(inventory) > maxOfferBytes && len(inventory.GetObjects()) > 0 {
		inventory.Objects = inventory.GetObjects()[:len(inventory.GetObjects())*7/8]
	}
	return proto.Marshal(inventory)
}

func lastRecord(inventory *Inventory) uint64 {
	for _, s := range slices.Backward(inventory.GetSnapshots()) {
		if s.GetThrough() > s.GetSeq() {
			return s.GetThrough()
		}
	}
	return 0
}

// stamp hashes the notes up to a record, back to one that has a time. With its nanoseconds, timeline and fingerprints,
// that note is in no other history, even one that began as a copy of this one. It returns 0 if there is none.
func stamp(log store.Log, inventory *Inventory, through uint64) uint64 {
	hash := xxh3.New()
	for _, s := range slices.Backward(inventory.GetSnapshots()) {
		last := min(s.GetThrough(), through)
		if last <= s.GetSeq() {
			continue
		}
		var notes [][]byte
		err := log.Notes(max(s.GetSeq(), last-min(last, stampRecords)), last, func(_ uint64, note []byte) error {
			notes = append(notes, slices.Clone(note))
			return nil
		})
		if err != nil { // Then the records are copied again, which finds out what is wrong.
			return 0
		}
		for i, encoded := range slices.Backward(notes) {
			_, _ = hash.Write(binary.LittleEndian.AppendUint64(encoded, last-uint64(len(notes)-1-i))) // It cannot fail.
			note := &storagev1.Note{}
			if proto.Unmarshal(encoded, note) == nil && note.GetSummary().GetTime() != nil {
				return hash.Sum64()
			}
		}
	}
	return 0
}

// hasRecords reports whether an inventory has every record after one entry and up to another.
func hasRecords(inventory *Inventory, after, through uint64) bool {
	for _, s := range inventory.GetSnapshots() {
		if s.GetSeq() <= after {
			after = max(after, s.GetThrough())
		}
	}
	return after >= through
}

// markHeld marks in a session's inventory what a backup of it has already.
func markHeld(log store.Log, inventory, backup *Inventory) {
	sizes := map[string]uint64{}
	for _, object := range backup.GetObjects() {
		sizes[object.GetName()] = object.GetBytes()
	}
	for _, object := range inventory.GetObjects() {
		size, has := sizes[object.GetName()]
		object.Held = has && size == object.GetBytes()
	}
	if !canExtend(log, inventory, backup) {
		return
	}
	inventory.Extends = lastOf(backup)
	checksums := map[uint64]uint64{}
	for _, s := range backup.GetSnapshots() {
		checksums[s.GetSeq()] = s.GetChecksum()
	}
	for _, s := range inventory.GetSnapshots() {
		s.Held = s.GetChecksum() != 0 && s.GetChecksum() == checksums[s.GetSeq()]
	}
}

// canExtend reports whether a backup has, as they are, all of a session's records that are not newer than it.
func canExtend(log store.Log, inventory, backup *Inventory) bool {
	end, shares := lastOf(backup), false
	if end == 0 || end > lastOf(inventory) {
		return false
	}
	for _, s := range inventory.GetSnapshots() {
		through := min(s.GetThrough(), end)
		if through > s.GetSeq() && !hasRecords(backup, s.GetSeq(), through) {
			return false
		}
		shares = shares || through > s.GetSeq()
	}
	return !shares || backup.GetStamp() != 0 && stamp(log, inventory, lastRecord(backup)) == backup.GetStamp()
}
