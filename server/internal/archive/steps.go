package archive

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/ledger"
)

const (
	maxListedSteps = 1000
	maxListedBytes = 2 << 20
)

// Steps returns the summaries of the kept steps above a step number, or of the most recent if that is nil.
func (a *Archive) Steps(ctx context.Context, after *uint64, limit uint32) ([]*pb.StepSummary, error) {
	page := stepPage{room: min(uint64(cmp.Or(limit, maxListedSteps)), maxListedSteps)}
	err := a.withFiles(ctx, func() error {
		latest := a.latest()
		page.after = latest.State.Step - min(latest.State.Step, page.room)
		if after != nil {
			page.after = *after
		}
		recent := latest.Ledger.Recent
		for _, s := range a.stretches(latest) {
			if len(recent) > 0 {
				s.lastStep = min(s.lastStep, recent[0].GetPosition().GetStep()-1)
			}
			if s.lastStep <= max(page.after, s.step) {
				continue
			}
			err := a.readNotes(s, func(note *ledger.Note) bool { return !note.GetStepped() || page.add(note.GetSummary()) })
			if err != nil {
				return err
			}
		}
		for summary := range slices.Values(recent) {
			page.add(summary)
		}
		return nil
	})
	return page.steps, err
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
		p.bytes += proto.Size(summary)
		if p.bytes > maxListedBytes {
			p.room = 0
		}
	}
	return p.room > 0
}
