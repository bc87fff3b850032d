//go:build linux

package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/zeebo/xxh3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"

	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/shm"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/optimizer"
)

// A bare pipeline is a step with no protobuf, validation, receipts, snapshots or growing files. A stream begins with
// the caller's number, answered by the name of its shared memory, if any. Then each message is one chunk of the
// gradient, answered by that chunk of the parameters. With shared memory the messages are empty, and the chunks take
// the extents in turn. One more empty answer says that the log is synced.
const bareExtents = 4

type bareSession struct {
	*job
	state, spare optimizer.Slots[float32]
	update       optimizer.Update
	log          *bareLog
	sharesMemory bool

	// The rest is for rounds. closed is closed when the open round has been stored.
	contributions [][]float32
	mu            sync.Mutex
	arrived       int
	closed        chan struct{}
}

// serveBare serves the job in a directory, where it also keeps its log.
func serveBare(address, directory string) error {
	s := &bareSession{closed: make(chan struct{})}
	encoded, err := os.ReadFile(filepath.Join(directory, "job.json"))
	if err == nil {
		err = json.Unmarshal(encoded, &s.job)
	}
	if err != nil {
		return err
	}
	initial := s.initial()[only].Float32s()
	s.state, s.spare, s.update = freshSlots(initial), freshSlots(initial), s.plan(optimizer.Progress{})
	s.sharesMemory = strings.HasPrefix(address, "unix:") && (len(initial) > passElements || s.Workers > 0)
	for range s.Workers {
		s.contributions = append(s.contributions, onHugePages(initial))
	}
	if s.Durable {
		if s.log, err = newBareLog(filepath.Join(directory, "log"), 4*len(initial), s.ChunkBytes); err != nil {
			return err
		}
	}
	return serveAsIs(address, s.serve)
}

func (s *bareSession) plan(progress optimizer.Progress) optimizer.Update {
	const crowding = 4 // As in the real server.
	return s.Rule.Plan(s.hyperparameters(), progress).ForModelSize(crowding * 4 * int64(len(s.state.Parameters)))
}

func (s *bareSession) serve(stream grpc.ServerStream) error {
	var hello mem.BufferSlice
	err := stream.RecvMsg(&hello)
	if err != nil {
		return err
	}
	c, socket := &bareCaller{bareSession: s, stream: stream, kept: make([]float32, s.ChunkBytes/4)}, ""
	if s.sharesMemory {
		if c.region, socket, err = shm.Offer(bareExtents * s.ChunkBytes); err != nil {
			return err
		}
	}
	for err = c.send([]byte(socket)); err == nil; {
		if s.Workers > 0 {
			err = c.contribute(int(hello.Materialize()[0]))
		} else {
			err = c.step()
		}
	}
	return err
}

// bareCaller is the server's side of one stream.
type bareCaller struct {
	*bareSession
	stream grpc.ServerStream
	region *shm.Region
	kept   []float32
}

func (c *bareCaller) send(data []byte) error {
	return c.stream.SendMsg(mem.BufferSlice{mem.SliceBuffer(data)})
}

// eachChunk answers the messages of one pass over the model. A chunk that came inline is in kept.
func (c *bareCaller) eachChunk(answer func(from, to int, shared []float32) ([]float32, error)) error {
	for from := 0; from < len(c.state.Parameters); from += len(c.kept) {
		var message mem.BufferSlice
		if err := c.stream.RecvMsg(&message); err != nil {
			return err
		}
		room := tensor.Bytes(c.kept)
		for _, frame := range message {
			room = room[kernel.Copy(room, frame.ReadOnlyData()):]
		}
		message.Free()
		to := min(from+len(c.kept), len(c.state.Parameters))
		var shared []float32
		if c.region != nil {
			shared = tensor.View[float32](c.region.Bytes)[from%(bareExtents*len(c.kept)):][:to-from]
		}
		inline, err := answer(from, to, shared)
		if err == nil {
			err = c.send(tensor.Bytes(inline))
		}
		if err != nil {
			return err
		}
		if shared != nil {
			wire.Hurry()
		}
	}
	return nil
}

func (c *bareCaller) step() error {
	if err := c.eachChunk(c.apply); err != nil {
		return err
	}
	if err := c.commit(); err != nil || !c.Durable {
		return err
	}
	return c.send(nil)
}

func (c *bareCaller) apply(from, end int, shared []float32) (inline []float32, err error) {
	for at := from; at < end && err == nil; at += passElements {
		to := min(at+passElements, end)
		dst, src, kept := cut(c.spare, at, to), cut(c.state, at, to), c.kept[:to-at]
		if shared != nil {
			_, err = optimizer.Exchange(c.update, dst, src, kept, shared[at-from:to-from])
		} else {
			kept, inline = c.kept[at-from:to-from], c.spare.Parameters[from:end]
			_, err = optimizer.Apply(c.update, dst, src, kept)
		}
		xxh3.Hash(tensor.Bytes(kept))
		c.log.write(4*at, tensor.Bytes(kept))
	}
	return inline, err
}

func (s *bareSession) commit() error {
	s.state, s.spare, s.update = s.spare, s.state, s.plan(s.update.Next())
	return s.log.sync()
}
