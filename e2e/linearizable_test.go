package e2e

import (
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
)

func TestCompetingClientsAreLinearizable(t *testing.T) {
	seed := servertest.Seed(t)
	p := servertest.StartProcess(t, "--snapshot-records", "25")
	proxy := servertest.NewProxy(t, p.Address)
	run := create(t, servertest.Connect(t, p.Address), "run", servertest.Counter())
	h := &servertest.History{}
	var done atomic.Bool
	defer done.Store(true)
	clients, ctx := errgroup.WithContext(t.Context())
	for i := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, i+1))
		s := open(t, servertest.Connect(t, proxy.Address), "run", client.WithChunkBytes(2048))
		clients.Go(func() (err error) {
			for err == nil && !done.Load() {
				patience := servertest.Patience
				if random.IntN(4) == 0 {
					patience = time.Duration(random.IntN(2000)) * time.Microsecond
				}
				err = h.Compete(ctx, s, patience)
				time.Sleep(time.Duration(random.IntN(3000)) * time.Microsecond)
			}
			return err
		})
	}
	random := rand.New(rand.NewPCG(seed, 0))
	for range servertest.Scale(60, 1500) {
		goal := h.Applied() + 3
		require.Eventually(t, func() bool { return h.Applied() >= goal || ctx.Err() != nil }, servertest.Patience, time.Millisecond)
		switch direction := servertest.Direction(random.IntN(2)); random.IntN(8) {
		case 0:
			p.Crash()
		case 1:
			p.Stop()
			p.Start()
		case 2, 3, 4:
			proxy.Drop(direction)
			time.Sleep(5 * time.Millisecond)
			proxy.Cut()
		default:
			proxy.CutAfter(direction, 1+random.IntN(20_000))
		}
	}
	done.Store(true)
	require.NoError(t, clients.Wait())
	p.Crash() // Nothing is in flight after this.
	h.Check(t, run)
}
