package history

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

const (
	maxListedSteps = 1000
	maxListedBytes = 2 << 20
)

// Steps returns the summaries of the kept steps above a step number, or of the most recent if that is nil.
func (r *Run) Steps(ctx context.Context, after *uint64, limit uint32) ([]*pb.StepSummary, error) {
	if err := r.ready(ctx); err != nil {
		return nil, err
	}
	r.files.RLock()
	defer r.files.RUnlock()
	r.mu.Lock()
	if r.unusable != nil {
		defer r.mu.Unlock()
		return nil, r.unusable
	}
	stretches, recent := r.stretches(), slices.Clone(r.recent)
	page := stepPage{room: min(uint64(cmp.Or(limit, maxListedSteps)), maxListedSteps)}
	page.after = r.state.Step - min(r.state.Step, page.room)
	r.mu.Unlock()
	if after != nil {
		page.after = *after
	}
	for _, s := range stretches {
		if len(recent) > 0 {
			s.lastStep = min(s.lastStep, recent[0].GetPosition().GetStep()-1)
		}
		if s.lastStep <= max(page.after, s.step) {
			continue
		}
		if err := r.log.Notes(s.seq, s.lastSeq, func(_ uint64, encoded []byte) error {
			note := &Note{}
			if err := proto.Unmarshal(encoded, note); err != nil || !note.GetStepped() {
				return err
			}
			if note.GetSummary().GetPosition().GetStep() > s.lastStep || !page.add(note.GetSummary()) {
				return errStopped
			}
			return nil
		}); err != nil && !errors.Is(err, errStopped) {
			return nil, err
		}
	}
	for _, summary := range recent {
		page.add(summary)
	}
	return page.steps, nil
}

type stepPage struct {
	after, room uint64
	bytes       int
	steps       []*pb.StepSummary
}

// add reports whether there is room for more.
func (p *stepPage) add(summary *pb.StepSummary) bool {
	if p.room > 0 && summary.GetPosition().GetStep() > p.after {
		p.steps, p.room = append(p.steps, summary), p.room-1
		if p.bytes += proto.Size(summary); p.bytes > maxListedBytes {
			p.room = 0
		}
	}
	return p.room > 0
}
