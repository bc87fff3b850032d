package client

import (
	"cmp"
	"context"
	"errors"
	"io"
	"iter"
	"maps"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/optimizer"
)

// State is everything that a run needs to continue. [Handle.State] returns it, and [Client.Create] and
// [Handle.Upload] accept it unchanged. A new run needs only Rule, Groups and Parameters.
type State struct {
	Rule optimizer.Rule
	// Groups holds the hyperparameters of each group of tensors. With none, there is one of defaults.
	Groups []*Hyperparameters
	// Parameters includes the buffers.
	Parameters Tensors
	// A tensor is absent from these until a step writes it. One that is supplied is used by the first step.
	Velocity, SecondMoment, MaxSecondMoment, MeanGradient Tensors
	// Held is the weights that workers hold, in a session whose rounds are quantized.
	Held Tensors
	// Step is the number of steps taken.
	Step uint64
	// Extra is the harness state: up to 1 MiB that the server stores and never reads.
	Extra []byte
	// WorkerExtra is the harness state of each worker.
	WorkerExtra map[string][]byte
}

// storedSlot ties a field of a State to its slot.
type storedSlot struct {
	slot    pb.Slot
	tensors *Tensors
}

func (s *State) stored() []storedSlot {
	return []storedSlot{
		{pb.Slot_SLOT_PARAMETERS, &s.Parameters},
		{pb.Slot_SLOT_VELOCITY, &s.Velocity},
		{pb.Slot_SLOT_SECOND_MOMENT, &s.SecondMoment},
		{pb.Slot_SLOT_MAX_SECOND_MOMENT, &s.MaxSecondMoment},
		{pb.Slot_SLOT_MEAN_GRADIENT, &s.MeanGradient},
		{pb.Slot_SLOT_HELD, &s.Held},
	}
}

// Slots yields the arrays that the state has for one tensor, with the names of their slots, such as "velocity".
func (s *State) Slots(name string) iter.Seq2[string, Tensor] {
	return func(yield func(string, Tensor) bool) {
		for _, field := range s.stored() {
			if t, ok := (*field.tensors)[name]; ok && !yield(tensor.SlotName(field.slot), t) {
				return
			}
		}
	}
}

// tensors checks the state's arrays, and returns their descriptions and their values in name order.
func (s *State) tensors() (descriptions []*pb.Tensor, runs []wire.Run, err error) {
	for _, field := range s.stored() {
		for name := range *field.tensors {
			if _, ok := s.Parameters[name]; !ok {
				return nil, nil, invalid("tensor %q has a %s but no parameters", name, tensor.SlotName(field.slot))
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.Parameters)) {
		description, err := s.Parameters[name].declare(name)
		if err != nil {
			return nil, nil, err
		}
		descriptions = append(descriptions, description)
		for _, field := range s.stored() {
			if values, ok := (*field.tensors)[name]; ok {
				run, err := values.runFor(name, field.slot, s.Parameters[name])
				if err != nil {
					return nil, nil, err
				}
				runs = append(runs, run)
			}
		}
	}
	return descriptions, runs, nil
}

// write cuts the state into messages, of which only the first has more than values.
func (s *State) write(chunkBytes uint32, send func(part *pb.State, first bool) error) error {
	if s == nil {
		return invalid("the state is nil")
	}
	descriptions, runs, err := s.tensors()
	if err := cmp.Or(err, checkExtra(s.Extra)); err != nil {
		return err
	}
	head := &pb.State{Rule: string(s.Rule), Step: s.Step, Groups: s.Groups, Tensors: descriptions, Extra: s.Extra}
	if err := send(head, true); err != nil {
		return err
	}
	for _, worker := range slices.Sorted(maps.Keys(s.WorkerExtra)) {
		if err := send(&pb.State{WorkerExtra: map[string][]byte{worker: s.WorkerExtra[worker]}}, false); err != nil {
			return err
		}
	}
	packer := wire.NewPacker(&pb.Format{ChunkBytes: chunkBytes}, func(chunks []*pb.Chunk) error {
		return send(&pb.State{Chunks: chunks}, false)
	})
	for _, run := range runs {
		if err := packer.Add(run); err != nil {
			return err
		}
	}
	return packer.Flush()
}

// download is a State that is being received, or has been.
type download struct {
	State
	position *Position
	probe    Tensors
	sizes    map[string]int
}

// download makes one try at reading a state.
func (c *Client) download(ctx context.Context, request *pb.DownloadStateRequest) (*download, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.api.DownloadState(ctx, request, about{session: request.GetSession()})
	if err != nil {
		return nil, err
	}
	d := &download{}
	for {
		part := wire.Borrowed[*pb.DownloadStateResponse]{Message: &pb.DownloadStateResponse{}}
		if err := stream.RecvMsg(&part); errors.Is(err, io.EOF) {
			return d, d.checkWhole()
		} else if err != nil {
			return nil, err
		}
		err := d.add(part.Message)
		part.Release()
		if err != nil {
			return nil, err
		}
	}
}

func (d *download) begin(head *pb.DownloadStateResponse) (err error) {
	state := head.GetState()
	d.position, d.probe, d.sizes = head.GetPosition(), Tensors{}, map[string]int{}
	d.State = State{
		Rule: optimizer.Rule(state.GetRule()), Step: state.GetStep(),
		Groups: state.GetGroups(), Extra: state.GetExtra(),
		WorkerExtra: map[string][]byte{},
	}
	for _, field := range d.stored() {
		*field.tensors = Tensors{}
	}
	for _, description := range state.GetTensors() {
		name := description.GetName()
		d.Parameters[name], d.sizes[name], err = declared(description)
		if err != nil {
			return err
		}
	}
	return nil
}

func (d *download) add(part *pb.DownloadStateResponse) error {
	if d.sizes == nil {
		if err := d.begin(part); err != nil {
			return err
		}
	}
	maps.Copy(d.WorkerExtra, part.GetState().GetWorkerExtra())
	for _, chunk := range part.GetState().GetChunks() {
		name, slot := chunk.GetTensor(), d.slot(chunk.GetSlot())
		parameter, known := d.Parameters[name]
		if !known || slot == nil {
			return badReply("there is no %s of tensor %q", tensor.SlotName(chunk.GetSlot()), name)
		}
		t := slot[name]
		if t.Data == nil { // Its length counts what has come.
			t.DType, t.Shape, t.Data = parameter.DType, parameter.Shape, newArray(d.sizes[name])[:0]
		}
		filled, err := fill(t.Data[:cap(t.Data)], len(t.Data), t.DType, chunk, cap(t.Data) >= uncachedBytes)
		if err != nil {
			return err
		}
		t.Data = t.Data[:filled]
		slot[name] = t
	}
	return nil
}

func (d *download) slot(slot pb.Slot) Tensors {
	if slot == pb.Slot_SLOT_PROBE {
		return d.probe
	}
	for _, field := range d.stored() {
		if field.slot == max(slot, pb.Slot_SLOT_PARAMETERS) {
			return *field.tensors
		}
	}
	return nil
}

func (d *download) checkWhole() error {
	if d.position == nil {
		return badReply("a state has no position")
	}
	for _, field := range append(d.stored(), storedSlot{pb.Slot_SLOT_PROBE, &d.probe}) {
		for name, t := range *field.tensors {
			if len(t.Data) != d.sizes[name] {
				return badReply("tensor %q is incomplete", name)
			}
		}
	}
	return nil
}
