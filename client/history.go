package client

import (
	"context"
	"iter"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

// Checkpoint names the last whole state, which is usually the current one. It is kept until the name is deleted.
func (h *Handle) Checkpoint(ctx context.Context, name string) (*Checkpoint, error) {
	return h.checkpoint(ctx, &pb.CreateCheckpointRequest{Session: h.name, Name: name})
}

// ReplaceCheckpoint is [Handle.Checkpoint], but moves the name if it exists.
func (h *Handle) ReplaceCheckpoint(ctx context.Context, name string) (*Checkpoint, error) {
	return h.checkpoint(ctx, &pb.CreateCheckpointRequest{Session: h.name, Name: name, Replace: true})
}

func (h *Handle) checkpoint(ctx context.Context, request *pb.CreateCheckpointRequest) (*Checkpoint, error) {
	response, err := changeWithID(ctx, h, h.client.api.CreateCheckpoint, request, &request.Id)
	return response.GetCheckpoint(), err
}

// Checkpoints lists the session's checkpoints, oldest first.
func (h *Handle) Checkpoints(ctx context.Context) ([]*Checkpoint, error) {
	response, err := read(ctx, h.client, h.client.api.ListCheckpoints, &pb.ListCheckpointsRequest{Session: h.name})
	return response.GetCheckpoints(), err
}

// DeleteCheckpoint lets a checkpoint's state be pruned.
func (h *Handle) DeleteCheckpoint(ctx context.Context, name string) error {
	request := &pb.DeleteCheckpointRequest{Session: h.name, Name: name}
	_, err := changeWithID(ctx, h, h.client.api.DeleteCheckpoint, request, &request.Id)
	return err
}

// Rewind returns to a kept step or restores a checkpoint, on a new timeline. The state that it leaves stays
// as an automatic checkpoint. If the session already has the state that is asked for, nothing changes.
func (h *Handle) Rewind(ctx context.Context, to Point) (*Info, error) {
	request := &pb.RewindRequest{Session: h.name, To: to.message}
	response, err := changeWithID(ctx, h, h.client.api.Rewind, request, &request.Id)
	return response.GetSession(), err
}

// ForkOptions are the ways in which a fork differs from its parent.
type ForkOptions struct {
	At      Point
	Changes *Changes
	// Settings are the parent's if nil.
	Settings *Settings
}

// Fork copies a kept state into a new session, which outlives this one. [Client.Open] opens it.
func (h *Handle) Fork(ctx context.Context, name string, options ForkOptions) (*Info, error) {
	request := &pb.ForkRequest{
		Session: h.name, NewSession: name,
		At: options.At.message, Changes: options.Changes, Settings: options.Settings.message(),
	}
	response, err := changeWithID(ctx, h, h.client.api.Fork, request, &request.Id)
	return response.GetSession(), err
}

// Steps yields the summaries of the steps above after, in ascending order. They are those that led to the current
// state, and stay for the session's life. An error ends it.
func (h *Handle) Steps(ctx context.Context, after uint64) iter.Seq2[*StepSummary, error] {
	return h.steps(ctx, &after)
}

// AllSteps is [Handle.Steps] from the start, with any metrics that were recorded before the first step.
func (h *Handle) AllSteps(ctx context.Context) iter.Seq2[*StepSummary, error] {
	return h.steps(ctx, nil)
}

// LatestSteps returns the summaries of up to 1000 of the latest steps, in ascending order.
func (h *Handle) LatestSteps(ctx context.Context, count uint32) ([]*StepSummary, error) {
	page, err := read(ctx, h.client, h.client.api.ListSteps, &pb.ListStepsRequest{Session: h.name, Limit: count})
	return page.GetSteps(), err
}

func (h *Handle) steps(ctx context.Context, after *uint64) iter.Seq2[*StepSummary, error] {
	return func(yield func(*StepSummary, error) bool) {
		request := &pb.ListStepsRequest{Session: h.name, After: after, FromStart: after == nil}
		for {
			page, err := read(ctx, h.client, h.client.api.ListSteps, request)
			if err != nil {
				yield(nil, err)
			}
			if len(page.GetSteps()) == 0 {
				return
			}
			for _, step := range page.GetSteps() {
				if !yield(step, nil) {
					return
				}
				request.After = new(step.GetPosition().GetStep())
			}
		}
	}
}

// Inspect shows what the step that led to the given step number did to count elements of a tensor, from
// offset. The tensor may be "" if it is the only one, and a count of 0 stands for up to 16.
func (h *Handle) Inspect(
	ctx context.Context, step uint64, tensor string, offset uint64, count uint32,
) (*Inspection, error) {
	return read(ctx, h.client, h.client.api.InspectStep,
		&pb.InspectStepRequest{Session: h.name, Step: step, Tensor: tensor, Offset: offset, Count: count})
}

// Verify checks every checksum and replays the log against the snapshots. Damage is a finding, not an error.
func (h *Handle) Verify(ctx context.Context) (*Verification, error) {
	return read(ctx, h.client, h.client.api.VerifySession, &pb.VerifySessionRequest{Session: h.name})
}

// Recover puts a damaged session back in service. The step is the last good one, as [Handle.Verify] named it,
// and stands for consent to lose those after it.
func (h *Handle) Recover(ctx context.Context, step uint64) (*Recovery, error) {
	return change(ctx, h.client, h.client.api.RecoverSession, &pb.RecoverSessionRequest{Session: h.name, Step: step})
}
