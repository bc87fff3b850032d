// Package statefile keeps a state as a safetensors file. Snapshots and exports share the layout:
//
//	NAME                            a tensor's parameters, or a buffer's value
//	optstate/SLOT/NAME              its other slots, such as velocity, where written
//	optstate/extra                  the harness state, as bytes
//	optstate/worker_extra/WORKER    a worker's harness state
//
// The metadata holds the format number, and the description of the state as protobuf JSON. A snapshot adds the
// ledger, and for a saved state has its manifest in place of the tensors. An export adds the origin, the settings of
// rounds if it has any, the digest and a checksum of all that the digest does not cover.
package statefile

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/safetensors"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/state"
)

const (
	// An export that needs nothing of the current format says firstFormat, so that every release imports it.
	firstFormat, currentFormat = "1", "2"

	formatKey   = "optstate.format"
	stateKey    = "optstate.state"
	ledgerKey   = "optstate.ledger"
	originKey   = "optstate.origin"
	roundsKey   = "optstate.rounds"
	digestKey   = "optstate.digest"
	checksumKey = "optstate.checksum"

	extraEntry        = "optstate/extra"
	workerExtraPrefix = "optstate/worker_extra/"
)

func entryName(tensorName string, slot pb.Slot) string {
	if slot == state.Parameters {
		return tensorName
	}
	return "optstate/" + tensor.SlotName(slot) + "/" + tensorName
}

// File is a state laid out for writing. The state must stay retained until it has been written.
type File struct {
	// Size is the length of the file.
	Size int64
	// Digest is set for an export.
	Digest string

	header []byte
	parts  []part
}

type part struct {
	safetensors.Entry
	tensor *state.Tensor
	slot   pb.Slot
	// bytes is the contents if tensor is nil.
	bytes []byte
}

// Snapshot lays out a state with the ledger that goes with it.
func Snapshot(state *state.State, ledger *storagev1.Ledger) (*File, error) {
	metadata, err := describe(state, ledgerKey, ledger)
	if err != nil {
		return nil, err
	}
	if state.IsSaved() {
		return layOutManifest(state, metadata)
	}
	return layOut(state, metadata)
}

// Export lays out a state for a user to keep. The rounds may be nil.
func Export(state *state.State, origin *storagev1.Origin, rounds *pb.Rounds) (*File, error) {
	metadata, err := describe(state, originKey, origin)
	if err == nil && rounds != nil {
		metadata[roundsKey], err = compactJSON(rounds)
	}
	if err != nil {
		return nil, err
	}
	if rounds == nil && !state.IsSaved() {
		metadata[formatKey] = firstFormat
	}
	metadata[digestKey], err = state.Digest()
	if err != nil {
		return nil, err
	}
	metadata[checksumKey] = checksum(metadata, state)
	return layOut(state, metadata)
}

func describe(state *state.State, key string, companion proto.Message) (map[string]string, error) {
	description := state.Describe()
	description.Extra = nil
	if state.IsSaved() && key == ledgerKey {
		description.Tensors = nil
	}
	metadata := map[string]string{formatKey: currentFormat, "format": "pt"} // Transformers asks for the latter.
	for key, message := range map[string]proto.Message{stateKey: description, key: companion} {
		text, err := compactJSON(message)
		if err != nil {
			return nil, err
		}
		metadata[key] = text
	}
	return metadata, nil
}

func compactJSON(message proto.Message) (string, error) {
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(message)
	if err != nil {
		return "", err
	}
	var compact bytes.Buffer // protojson varies its spacing on purpose.
	err = json.Compact(&compact, text)
	return compact.String(), err
}

func checksum(metadata map[string]string, state *state.State) string {
	hash := sha256.New()
	add := func(field []byte) {
		fmt.Fprintf(hash, "%d:", len(field))
		hash.Write(field)
	}
	for _, key := range []string{stateKey, originKey, digestKey} {
		add([]byte(metadata[key]))
	}
	if rounds, has := metadata[roundsKey]; has {
		add([]byte(rounds))
	}
	add(state.Extra)
	for _, worker := range state.Workers() {
		add([]byte(worker))
		add(state.WorkerExtra[worker])
	}
	return hex.EncodeToString(hash.Sum(nil))
}

func layOut(held *state.State, metadata map[string]string) (*File, error) {
	file := &File{Digest: metadata[digestKey]}
	for i := range held.Tensors {
		t := &held.Tensors[i]
		for _, slot := range state.StoredSlots {
			if t.Holds(slot) {
				entry := safetensors.Entry{
					Name: entryName(t.Name, slot), DType: t.DType, Shape: t.Shape, Bytes: t.Bytes(),
				}
				file.parts = append(file.parts, part{Entry: entry, tensor: t, slot: slot})
			}
		}
	}
	if len(held.Extra) > 0 {
		file.addBytes(extraEntry, held.Extra)
	}
	for _, worker := range held.Workers() {
		file.addBytes(workerExtraPrefix+worker, held.WorkerExtra[worker])
	}
	// Wide types come first, so that every tensor is aligned for readers that map the file.
	slices.SortStableFunc(file.parts, func(a, b part) int {
		return cmp.Compare(tensor.Size(b.DType), tensor.Size(a.DType))
	})
	return file, file.encodeHeader(metadata)
}

func (f *File) addBytes(name string, data []byte) {
	size := int64(len(data))
	entry := safetensors.Entry{Name: name, DType: tensor.Uint8, Shape: []uint64{uint64(size)}, Bytes: size}
	f.parts = append(f.parts, part{Entry: entry, bytes: data})
}

func (f *File) encodeHeader(metadata map[string]string) (err error) {
	header := safetensors.Header{Metadata: metadata}
	for _, p := range f.parts {
		header.Entries = append(header.Entries, p.Entry)
		f.Size += p.Bytes
	}
	f.header, err = header.Encode()
	f.Size += int64(len(f.header))
	return err
}

// Write writes the whole file.
func (f *File) Write(w io.Writer) error {
	write := func(data []byte, _ int64) error {
		_, err := w.Write(data)
		return err
	}
	err := write(f.header, 0)
	for _, p := range f.parts {
		if err != nil {
			break
		}
		if p.tensor == nil {
			err = write(p.bytes, 0)
		} else {
			err = p.tensor.Scan(p.slot, write)
		}
	}
	return err
}
