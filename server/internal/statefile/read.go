package statefile

import (
	"cmp"
	"errors"
	"io"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/safetensors"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

// ReadSnapshot loads a snapshot. Its store checks the bytes.
func ReadSnapshot(r io.Reader, pool *state.Pool) (*state.State, *storagev1.Ledger, error) {
	header, err := readHeader(r)
	if err != nil {
		return nil, nil, err
	}
	description, ledger := &pb.State{}, &storagev1.Ledger{}
	if err := cmp.Or(parse(header, stateKey, description), parse(header, ledgerKey, ledger)); err != nil {
		return nil, nil, err
	}
	if description.GetRule() == string(state.NoRule) {
		held, err := loadManifest(r, header, description, pool)
		return held, ledger, err
	}
	held, err := load(r, header, description, pool, true)
	return held, ledger, err
}

// ReadLedger reads only a snapshot's ledger.
func ReadLedger(r io.Reader) (*storagev1.Ledger, error) {
	header, err := readHeader(r)
	if err != nil {
		return nil, err
	}
	ledger := &storagev1.Ledger{}
	return ledger, parse(header, ledgerKey, ledger)
}

// Imported is what a file holds. Only an export has an origin, and only one of a session with workers has rounds.
type Imported struct {
	State  *state.State
	Origin *storagev1.Origin
	Rounds *pb.Rounds
}

// Import loads an export or a plain file of weights, with changes.
func Import(r io.Reader, pool *state.Pool, changes *pb.Changes, buffers []string) (Imported, error) {
	header, err := readHeader(r)
	if err != nil {
		return Imported{}, err
	}
	if _, ours := header.Metadata[formatKey]; !ours {
		description, err := describeWeights(header, changes, buffers)
		if err != nil {
			return Imported{}, err
		}
		held, err := load(r, header, description, pool, false)
		return Imported{State: held}, err
	}
	if len(buffers) > 0 {
		return Imported{}, fault.Invalid("the file is an export, which says itself what its buffers are")
	}
	var rounds *pb.Rounds
	if _, has := header.Metadata[roundsKey]; has {
		rounds = &pb.Rounds{}
		if err := parse(header, roundsKey, rounds); err != nil {
			return Imported{}, err
		}
	}
	held, origin, err := readExport(r, header, pool)
	if err != nil || proto.Size(changes) == 0 {
		return Imported{held, origin, rounds}, err
	}
	defer held.Release()
	changed, err := held.Derive(pool, changes)
	if err != nil {
		return Imported{}, err
	}
	return Imported{changed, state.OriginAfter(origin, held, changed), rounds}, nil
}

func readExport(r io.Reader, header *safetensors.Header, pool *state.Pool) (*state.State, *storagev1.Origin, error) {
	if _, isSnapshot := header.Metadata[ledgerKey]; isSnapshot {
		return nil, nil, fault.Invalid("the file is a snapshot from a data directory, " +
			"and cannot be checked by itself; export the session instead")
	}
	description, origin := &pb.State{}, &storagev1.Origin{}
	if err := cmp.Or(parse(header, stateKey, description), parse(header, originKey, origin)); err != nil {
		return nil, nil, err
	}
	state, err := load(r, header, description, pool, false)
	if err != nil {
		return nil, nil, err
	}
	digest, err := state.Digest()
	if err == nil && (digest != header.Metadata[digestKey] ||
		checksum(header.Metadata, state) != header.Metadata[checksumKey]) {
		err = fault.Invalid("the file does not match its digest: it was damaged or edited after the export")
	}
	if err != nil {
		state.Release()
		return nil, nil, err
	}
	return state, origin, nil
}

func readHeader(r io.Reader) (*safetensors.Header, error) {
	header, err := safetensors.ReadHeader(r)
	if malformed, ok := errors.AsType[safetensors.FormatError](err); ok {
		return nil, fault.Invalid("%v", malformed)
	} else if err != nil {
		return nil, err
	}
	if version, ours := header.Metadata[formatKey]; ours && version != firstFormat && version != currentFormat {
		return nil, fault.Invalid("the file is in format %.20q, and this optstate knows formats up to %s; upgrade it",
			version, currentFormat)
	}
	return header, nil
}

func parse(header *safetensors.Header, key string, message proto.Message) error {
	if err := protojson.Unmarshal([]byte(header.Metadata[key]), message); err != nil {
		return fault.Invalid("the file's %s is damaged: %.300v", key, err)
	}
	return nil
}

func describeWeights(header *safetensors.Header, changes *pb.Changes, buffers []string) (*pb.State, error) {
	switch {
	case slices.ContainsFunc(header.Entries, isOurs):
		return nil, fault.Invalid("the file is an export that has lost its metadata; export it again, " +
			"or save its weights alone")
	case changes.GetRule() == string(state.NoRule):
		return describePlainSave(header, changes)
	case !changes.GetZeroVelocity() || changes.GetConvertVelocity():
		return nil, fault.Invalid("the file holds weights and no optimizer state; to start from it, " +
			"ask for zero velocity and name a rule")
	case changes.GetRule() == "":
		return nil, fault.Invalid("the file holds weights and names no rule; name one")
	case len(changes.GetGroups()) > 1:
		return nil, fault.Invalid("there are changes for %d groups, but a file of weights makes one",
			len(changes.GetGroups()))
	}
	group := &pb.Hyperparameters{}
	for _, h := range append([]*pb.Hyperparameters{changes.GetHyperparameters()}, changes.GetGroups()...) {
		proto.Merge(group, h)
	}
	description := &pb.State{Rule: changes.GetRule(), Groups: []*pb.Hyperparameters{group}}
	for _, entry := range header.Entries {
		description.Tensors = append(description.Tensors, &pb.Tensor{
			Name: entry.Name, Dtype: entry.DType, Shape: entry.Shape, Buffer: !tensor.IsFloat(entry.DType),
		})
	}
	for _, pattern := range buffers {
		matcher, err := regexp.Compile("(?s)^" + strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*") + "$")
		matched := false
		for _, t := range description.GetTensors() {
			if err == nil && matcher.MatchString(t.GetName()) {
				t.Buffer, matched = true, true
			}
		}
		if !matched {
			return nil, fault.Invalid("the buffer pattern %.600q matches no tensor of the file", pattern)
		}
	}
	for _, t := range description.GetTensors() {
		if !t.GetBuffer() && tensor.IsHalf(t.GetDtype()) {
			t.Dtype = tensor.Float32
		}
	}
	return description, nil
}

// load reads the bytes after the header into a state of the given description.
func load(
	r io.Reader, header *safetensors.Header, description *pb.State, pool *state.Pool, stored bool,
) (*state.State, error) {
	attempt, err := pool.Load(description, stored)
	if err != nil {
		return nil, err
	}
	defer attempt.Abort()
	for _, entry := range header.Entries {
		if worker, ok := strings.CutPrefix(entry.Name, workerExtraPrefix); ok || entry.Name == extraEntry {
			err = loadExtra(r, entry, attempt, worker, ok)
		} else {
			err = loadSlot(r, entry, attempt)
		}
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil, fault.Invalid("the file ends inside tensor %q; was it copied whole?", entry.Name)
		} else if err != nil {
			return nil, err
		}
	}
	if _, err := io.ReadFull(r, make([]byte, 1)); err == nil {
		return nil, fault.Invalid("the file goes on after its last tensor")
	} else if !errors.Is(err, io.EOF) {
		return nil, err
	}
	if _, err := attempt.Finish(); err != nil {
		return nil, err
	}
	return attempt.Commit(), nil
}

func loadExtra(r io.Reader, entry safetensors.Entry, attempt *state.Attempt, worker string, isWorkers bool) error {
	if entry.Bytes > state.MaxExtra {
		return fault.Limit("%.200q has %d bytes, and the limit is %d", entry.Name, entry.Bytes, state.MaxExtra)
	}
	extra := make([]byte, entry.Bytes)
	if _, err := io.ReadFull(r, extra); err != nil {
		return err
	}
	if isWorkers {
		return attempt.AddWorkerExtra(map[string][]byte{worker: extra})
	}
	attempt.Next().Extra = extra
	return nil
}

func loadSlot(r io.Reader, entry safetensors.Entry, attempt *state.Attempt) error {
	chunk := &pb.Chunk{Tensor: entry.Name, Slot: state.Parameters, Encoding: entry.DType}
	for _, slot := range state.StoredSlots[1:] {
		if name, ok := strings.CutPrefix(entry.Name, entryName("", slot)); ok {
			chunk.Tensor, chunk.Slot = name, slot
		}
	}
	index, ok := attempt.Next().Find(chunk.GetTensor())
	if ok && !slices.Equal(attempt.Next().Tensors[index].Shape, entry.Shape) {
		return fault.Invalid("%q has not the shape that the file's description gives", entry.Name)
	}
	buffer := bufpool.Get(int(min(entry.Bytes, state.PieceBytes)))
	defer bufpool.Put(buffer)
	for done := int64(0); ; {
		chunk.Offset = uint64(done) / uint64(tensor.Size(entry.DType))
		chunk.Data = (*buffer)[:min(entry.Bytes-done, state.PieceBytes)]
		if _, err := io.ReadFull(r, chunk.GetData()); err != nil {
			return err
		}
		if err := attempt.Decode(chunk, attempt.Apply); err != nil {
			return err
		}
		done += int64(len(chunk.GetData()))
		if done == entry.Bytes {
			return nil
		}
	}
}

func isOurs(entry safetensors.Entry) bool { return strings.HasPrefix(entry.Name, "optstate/") }
