package state

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"maps"
	"slices"
)

// Digest returns the SHA-256 of the step number and, in name order, each tensor's name, type, shape, update
// count and written slots. docs/storage.md gives the exact bytes.
func (s *State) Digest() (string, error) {
	hash := sha256.New()
	numbers := func(values ...uint64) { _ = binary.Write(hash, binary.LittleEndian, values) } // A hash cannot fail.
	numbers(s.Step)
	for _, name := range slices.Sorted(maps.Keys(s.index)) {
		t := &s.Tensors[s.index[name]]
		numbers(uint64(len(name)))
		hash.Write([]byte(name))
		numbers(uint64(t.DType), uint64(len(t.Shape)))
		numbers(t.Shape...)
		numbers(t.Updates)
		for _, slot := range StoredSlots {
			if !t.Holds(slot) {
				continue
			}
			numbers(uint64(slot))
			if err := t.Scan(slot, func(data []byte, _ int64) error {
				_, err := hash.Write(data)
				return err
			}); err != nil {
				return "", err
			}
		}
		numbers(0)
	}
	return hex.EncodeToString(hash.Sum(nil)), nil
}
