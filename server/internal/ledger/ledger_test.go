package ledger

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/journal"
)

func applying(l *Ledger, writer string, number uint64) *Note {
	note := l.NewNote(number)
	note.Stepped, note.Requests = true, []*Request{{Id: &pb.RequestId{Writer: writer, Number: number}}}
	return note
}

func withWriters(count int) *Ledger {
	l := New(nil, journal.Journal{})
	for writer := range count {
		l = l.After(applying(l, strconv.Itoa(writer), 1))
	}
	return l
}

func TestALedgerNeverChanges(t *testing.T) {
	l := withWriters(20)
	first := l.NewNote(5)
	first.Members = map[string]*storagev1.Member{"a": {CountedStep: 5}}
	AddCheckpoint(first, "old", &Mark{Seq: 1})
	l = l.After(first)
	before := proto.CloneOf(l.Stored())

	note := applying(l, "3", 2)
	StartTimeline(note, "a rewind")
	note.Members, note.DeleteCheckpoints = map[string]*storagev1.Member{"b": {}}, []string{"old"}
	AddCheckpoint(note, "new", &Mark{Seq: 2})
	next := l.After(note)

	require.True(t, proto.Equal(before, l.Stored()))
	require.Zero(t, next.GetMembers()["a"].GetCountedStep())
	require.Equal(t, []uint64{2}, next.Pins())
}

func TestTheNewestWritersKeepTheirReceipts(t *testing.T) {
	const writers = maxWriters + maxWriters/4
	l := withWriters(writers)
	require.Less(t, len(l.Stored().GetReceipts()), writers)
	for writer := writers - maxWriters; writer < writers; writer++ {
		receipt, err := l.Receipt(&pb.RequestId{Writer: strconv.Itoa(writer), Number: 1})
		require.NoError(t, err)
		require.NotNil(t, receipt, writer)
	}
}

func BenchmarkAfterAStep(b *testing.B) {
	for _, writers := range []int{1, 300, maxWriters} {
		b.Run(strconv.Itoa(writers), func(b *testing.B) {
			l := withWriters(writers)
			for number := uint64(2); b.Loop(); number++ {
				l = l.After(applying(l, "0", number))
			}
		})
	}
}
