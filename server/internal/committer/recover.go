package committer

import (
	"context"
	"fmt"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/archive"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
)

// checkAuditable refuses a session that is out of service for another cause than damage.
func (s *Session) checkAuditable() error {
	if err := s.Err(); !fault.Has(err, pb.Reason_REASON_DAMAGED) {
		return err
	}
	return nil
}

// Verify checks all of the session's files, and changes nothing.
func (s *Session) Verify(ctx context.Context) (*pb.VerifySessionResponse, error) {
	if s.view.Load() == nil { // Loading may add an entry.
		if err := s.turn.Acquire(ctx); err != nil {
			return nil, err
		}
		defer s.turn.Release()
	}
	if err := s.checkAuditable(); err != nil {
		return nil, err
	}
	return s.archive.Verify(ctx)
}

// Recover puts the session back in service at its last good step, which the caller must name. It returns
// where the damaged files now are.
func (s *Session) Recover(ctx context.Context, step uint64) (string, error) {
	if err := s.changing.Acquire(ctx); err != nil {
		return "", err
	}
	defer s.changing.Release()
	if err := s.awaitTurn(ctx); err != nil {
		return "", err
	}
	defer s.turn.Release()
	if err := s.checkAuditable(); err != nil {
		return "", err
	}
	s.Wait()
	if err := s.reopenIfInDoubt(); err != nil {
		return "", err
	}
	return s.archive.Repair(ctx, step, s.restore)
}

// restore commits the last good state as a base, without the checkpoints that are lost.
func (s *Session) restore(salvage archive.Salvage) error {
	found := salvage.Version
	if found == nil {
		note := s.view.Load().Ledger.NewNote(s.view.Load().State.Step)
		note.DeleteCheckpoints, note.DropSaves = salvage.LostCheckpoints, salvage.LostSaves
		return s.saveReopened(note)
	}
	note := found.Ledger.NewNote(found.State.Step)
	note.DeleteCheckpoints, note.DropSaves, note.Unsaved = salvage.LostCheckpoints, salvage.LostSaves, new(false)
	if !salvage.Current || found.Ledger.GetUnsaved() {
		cause := fmt.Sprintf("recovery from damage lost what came after step %d", found.State.Step)
		ledger.ReplaceState(note, cause, nil)
	}
	if err := s.startFrom(*found, note); err != nil {
		return err
	}
	s.failure.Store(nil)
	return nil
}
