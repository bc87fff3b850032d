package round

import (
	"context"
	"io"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/round/machine"
	"github.com/optstate/optstate/server/internal/state"
)

// reminderInterval is the longest that a waiting worker is left without word.
const reminderInterval = 10 * time.Second

// Sink is where a worker's answer goes.
type Sink interface {
	// Waiting tells the worker whom its round waits for.
	Waiting(*pb.Round) error
	// Begin starts an answer from a provisional state, and Discard takes back what has been sent of it.
	Begin(*state.State)
	Discard() error
	// Values sends a range of a tensor, and Difference the encoded blocks that the worker is to add to one.
	Values(tensor int, offset, count int64) error
	Difference(tensor int, offset, count int64, blocks io.ReaderAt) error
	// Flush says that nothing more is ready.
	Flush() error
}

// follower is one worker's place in its answer.
type follower struct {
	*Contribution
	sink Sink
	// result is held, and sent is how many of its stretches the sink has had.
	result *Result
	sent   int
	// told is the last round that the worker was told of. It is told of no other before quietUntil.
	told                 *pb.Round
	remindAt, quietUntil time.Time
}

var errStopping = fault.New(pb.Reason_REASON_OUTCOME_UNKNOWN,
	"the server is stopping; repeat the contribution with the same id")

// Answer sends the worker what there is to know, until its contribution has a verdict. If the commit has a summary,
// it ends the answer that the sink has begun. Otherwise there is no such answer, and the worker needs the whole
// current state, or with committer.ErrRepeat that of a repeat.
//
// A worker whose round is not closing is sent away when stopping is closed.
func (c *Contribution) Answer(ctx context.Context, sink Sink, stopping <-chan struct{}) (*pb.Commit, error) {
	f := &follower{Contribution: c, sink: sink}
	defer func() { f.result.release() }()
	for {
		n := f.look()
		if n.verdict != nil && n.verdict.Err != nil { // The error itself takes back what was sent.
			n.result.release()
			return f.conclude(ctx, n.verdict)
		}
		if err := f.send(n.result); err != nil {
			return nil, err
		}
		if n.verdict != nil {
			return f.conclude(ctx, n.verdict)
		}
		if err := f.tell(n.round); err != nil {
			return nil, err
		}
		leave := stopping
		if n.closing {
			leave = nil
		}
		select {
		case <-c.news:
		case <-n.changed:
			f.gatherChanges()
		case <-f.alarm(n):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-leave:
			return nil, errStopping
		}
	}
}

// news is how a contribution stands at one moment.
type news struct {
	verdict *machine.Verdict
	// result is held. It is nil if there is none that the worker may be sent.
	result *Result
	// closing says that a round is being stored, or about to be.
	closing bool
	// quiet says that the worker is not to be told of its round yet. Otherwise round is set if it waits, and changed
	// once its contribution is whole.
	quiet   bool
	round   *pb.Round
	changed <-chan struct{}
}

func (f *follower) look() news {
	t, now := f.table, time.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	n := news{verdict: f.verdict, closing: t.attempt != nil && isClosed(t.attempt.sealed)}
	shown := f.Contribution.result
	if shown != nil && (f.entry.Early || isClosed(shown.sealed)) && (n.verdict == nil || n.verdict.Plan != nil) {
		n.result = shown.retain()
	}
	n.quiet = now.Before(f.quietUntil)
	if n.verdict != nil || !f.received || n.quiet {
		return n
	}
	if t.changed == nil {
		t.changed = make(chan struct{})
	}
	n.changed = t.changed
	if t.machine.Waits(f.entry) {
		if t.shown == nil || now.Sub(t.shownAt) > time.Second {
			t.shown, t.shownAt = t.machine.Round(now), now
		}
		n.round = t.shown
	}
	return n
}

// send takes over the hold on a result, which may be nil, and sends what is new of it.
func (f *follower) send(result *Result) error {
	previous := f.result
	f.result = result
	defer previous.release()
	if result != previous {
		f.sent = 0
		if previous != nil {
			if err := f.sink.Discard(); err != nil {
				return err
			}
		}
		if result != nil {
			f.sink.Begin(result.state)
		}
	}
	if result == nil {
		return nil
	}
	stretches, taken := result.after(f.sent)
	f.sent += taken
	for _, s := range stretches {
		if err := f.sendStretch(s); err != nil {
			return err
		}
	}
	return f.sink.Flush()
}

func (f *follower) sendStretch(s stretch) error {
	header, r := f.entry.Header, f.result
	holdsPrevious := header.GetStep() == r.from && header.GetReplyFormat().GetEncoding() == r.wire
	if s.codesAt < 0 || !holdsPrevious {
		return f.sink.Values(s.tensor, s.offset, s.count)
	}
	blocks := io.NewSectionReader(r.codes, s.codesAt, tensor.BlockBytes(r.wire, s.count))
	return f.sink.Difference(s.tensor, s.offset, s.count, blocks)
}

// tell says whom the round waits for, if that has changed or has not been said for a while.
func (f *follower) tell(round *pb.Round) error {
	now := time.Now()
	if round == nil || f.told != nil && sameStanding(round, f.told) && now.Before(f.remindAt) {
		return nil
	}
	f.told, f.remindAt = round, now.Add(reminderInterval)
	return f.sink.Waiting(round)
}

// gatherChanges has the worker look at its round again only after a while. Every worker is sent every name, so in a
// large round that is longer.
func (f *follower) gatherChanges() {
	if f.told != nil {
		names := len(f.told.GetContributed()) + len(f.told.GetMissing())
		f.quietUntil = time.Now().Add(50*time.Millisecond + time.Duration(names)*2*time.Millisecond)
	}
}

// alarm goes off when a quiet spell ends or a reminder is due. It is nil if only news can matter.
func (f *follower) alarm(n news) <-chan time.Time {
	switch {
	case n.quiet:
		return time.After(time.Until(f.quietUntil))
	case n.round != nil:
		return time.After(time.Until(f.remindAt))
	default:
		return nil
	}
}

func sameStanding(a, b *pb.Round) bool {
	isSilent := func(w *pb.Worker) bool { return w.GetState() == pb.WorkerState_WORKER_STATE_SILENT }
	sameWorker := func(a, b *pb.Worker) bool { return a.GetName() == b.GetName() && isSilent(a) == isSilent(b) }
	return slices.Equal(a.GetContributed(), b.GetContributed()) && slices.Equal(a.GetMissing(), b.GetMissing()) &&
		a.GetUnnamed() == b.GetUnnamed() && a.GetQuorum() == b.GetQuorum() &&
		proto.Equal(a.GetDeadline(), b.GetDeadline()) && slices.EqualFunc(a.GetAbsent(), b.GetAbsent(), sameWorker)
}

func (f *follower) conclude(ctx context.Context, verdict *machine.Verdict) (*pb.Commit, error) {
	if verdict.Record != nil {
		f.table.storeRecords(ctx)
	}
	switch {
	case verdict.Err != nil:
		return nil, verdict.Err
	case verdict.Repeat:
		return nil, committer.ErrRepeat
	}
	commit := &pb.Commit{
		Outcome: verdict.Outcome, Late: verdict.Outcome != pb.Outcome_OUTCOME_COUNTED, Notice: verdict.Notice,
	}
	if verdict.Plan != nil {
		commit.Position, commit.Summary = f.commit.GetPosition(), f.commit.GetSummary()
	}
	return commit, nil
}
