package ledger

import (
	"cmp"
	"maps"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
)

const (
	// maxWriters is how many writers' receipts are sure to be kept. An older writer's repeat of a step is still
	// refused, as stale.
	maxWriters     = 10_000
	maxWriterBytes = 128
	// maxNewer is how many receipts a note may have to copy, unless there are very many.
	maxNewer = 8
)

// Request identifies a mutation and its content.
type Request = storagev1.Request

// Receipt is a writer's last applied request.
type Receipt = storagev1.Receipt

// receipts holds a receipt for each writer, in layers of which the first outranks the rest. While one writer goes on,
// a note copies nothing. When another comes, it copies only the few in newer.
type receipts struct {
	lastWriter   string
	last         *Receipt
	newer, older map[string]*Receipt
}

func (r receipts) of(writer string) *Receipt {
	if writer == r.lastWriter {
		return r.last
	}
	return cmp.Or(r.newer[writer], r.older[writer])
}

func (r receipts) all() map[string]*Receipt {
	all := merged(r.older, r.newer)
	if r.last != nil {
		all[r.lastWriter] = r.last
	}
	return all
}

func (r receipts) after(note *Note) receipts {
	if len(note.GetRequests()) == 0 {
		return r
	}
	full := note.GetSummary()
	brief := &pb.StepSummary{
		Position: full.GetPosition(), Time: full.GetTime(), Lr: full.GetLr(), GradientNorm: full.GetGradientNorm(),
		VelocityNorm: full.GetVelocityNorm(), DisplacementNorm: full.GetDisplacementNorm(),
	}
	copied := false
	for _, request := range note.GetRequests() {
		writer, number := request.GetId().GetWriter(), request.GetId().GetNumber()
		if writer == "" || number < r.of(writer).GetNumber() {
			continue
		}
		if r.last != nil && writer != r.lastWriter {
			if !copied {
				r.newer, copied = merged(r.newer, nil), true
			}
			r.newer[r.lastWriter] = r.last
		}
		r.lastWriter, r.last = writer, &Receipt{Number: number, Fingerprint: request.GetFingerprint(), Summary: brief}
	}
	// This balances the copies of newer against the rarer ones of older.
	if len(r.newer) > max(maxNewer, len(r.older)/64) {
		return receipts{older: withoutOldest(r.all())}
	}
	return r
}

// withoutOldest lets the receipts grow an eighth past their limit, so that they are seldom sorted.
func withoutOldest(all map[string]*Receipt) map[string]*Receipt {
	if len(all) <= maxWriters+maxWriters/8 {
		return all
	}
	written := func(writer string) int64 { return all[writer].GetSummary().GetTime().AsTime().UnixNano() }
	newestFirst := slices.SortedFunc(maps.Keys(all), func(a, b string) int {
		return cmp.Or(cmp.Compare(written(b), written(a)), cmp.Compare(a, b))
	})
	for _, writer := range newestFirst[maxWriters:] {
		delete(all, writer)
	}
	return all
}

// CheckID refuses a request id that cannot be stored.
func CheckID(id *pb.RequestId) error {
	if len(id.GetWriter()) > maxWriterBytes {
		return fault.Invalid("the writer id has %d bytes, and the limit is %d", len(id.GetWriter()), maxWriterBytes)
	}
	if id.GetWriter() == "" && id.GetNumber() != 0 {
		return fault.Invalid("the request has a number but no writer; give both or neither")
	}
	return nil
}

// Receipt returns the receipt of a request id that has been applied, or nil for a new one.
func (l *Ledger) Receipt(id *pb.RequestId) (*Receipt, error) {
	last := l.receipts.of(id.GetWriter())
	switch {
	case last == nil || id.GetNumber() > last.GetNumber():
		return nil, CheckID(id)
	case id.GetNumber() < last.GetNumber():
		return nil, fault.New(pb.Reason_REASON_REQUEST_REUSED,
			"request %d of writer %q is older than its last, %d; number requests upwards",
			id.GetNumber(), id.GetWriter(), last.GetNumber())
	default:
		return last, nil
	}
}

// MatchingReceipt is Receipt for a request whose content is known, and refuses an id that came with other content.
func (l *Ledger) MatchingReceipt(request *Request) (*Receipt, error) {
	last, err := l.Receipt(request.GetId())
	if last != nil && last.GetFingerprint() != request.GetFingerprint() {
		return nil, fault.New(pb.Reason_REASON_REQUEST_REUSED,
			"request %d of writer %q was already applied, with other content; give a new request a new number",
			request.GetId().GetNumber(), request.GetId().GetWriter())
	}
	return last, err
}
