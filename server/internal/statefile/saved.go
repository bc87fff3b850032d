package statefile

import (
	"fmt"
	"io"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/safetensors"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/parts"
	"github.com/optstate/optstate/server/internal/state"
)

// manifestEntry stands in a snapshot of a saved state for all of its tensors.
const manifestEntry = "optstate/manifest"

func layOutManifest(held *state.State, metadata map[string]string) (*File, error) {
	manifest, err := proto.Marshal(held.Values.Manifest)
	if err != nil {
		return nil, err
	}
	file := &File{}
	file.addBytes(manifestEntry, manifest)
	file.addBytes(extraEntry, held.Extra)
	return file, file.encodeHeader(metadata)
}

func loadManifest(
	r io.Reader, header *safetensors.Header, description *pb.State, pool *state.Pool,
) (*state.State, error) {
	contents := map[string][]byte{}
	for _, entry := range header.Entries {
		data, err := io.ReadAll(io.LimitReader(r, entry.Bytes)) // The size has not been checked for damage yet.
		if err != nil {
			return nil, fmt.Errorf("reading %.200q: %w", entry.Name, err)
		}
		contents[entry.Name] = data
	}
	manifest := &parts.Manifest{}
	if err := proto.Unmarshal(contents[manifestEntry], manifest); err != nil {
		return nil, err
	}
	return pool.OpenSaved(manifest, contents[extraEntry], description.GetGroups())
}

// describePlainSave describes a plain file as a saved state, with its tensors as they are.
func describePlainSave(header *safetensors.Header, changes *pb.Changes) (*pb.State, error) {
	if changes.GetConvertVelocity() {
		return nil, fault.Invalid("the file holds weights and no velocity to convert")
	}
	all := &pb.Hyperparameters{}
	proto.Merge(all, changes.GetHyperparameters())
	description := &pb.State{
		Rule: changes.GetRule(), Groups: append([]*pb.Hyperparameters{all}, changes.GetGroups()...),
	}
	for _, entry := range header.Entries {
		description.Tensors = append(description.Tensors, &pb.Tensor{
			Name: entry.Name, Dtype: entry.DType, Shape: entry.Shape,
		})
	}
	return description, nil
}
