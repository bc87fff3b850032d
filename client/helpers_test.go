package client_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server"
)

func TestMain(m *testing.M) { servertest.Main(m) }

func connect(t *testing.T) *client.Client {
	return servertest.Connect(t, servertest.Embed(t, server.Config{}))
}

// lossyLink is one server, reached directly and through a proxy.
type lossyLink struct {
	*servertest.Proxy
	direct, lossy *client.Client
}

func connectLossy(t *testing.T, options ...client.Option) lossyLink {
	address := servertest.Embed(t, server.Config{})
	proxy := servertest.NewProxy(t, address)
	return lossyLink{proxy, servertest.Connect(t, address), servertest.Connect(t, proxy.Address, options...)}
}

// loseReply runs call, whose answer is lost once applied reports true. With giveUp its context ends then.
func (l lossyLink) loseReply(t *testing.T, giveUp bool, applied func() bool, call func(context.Context) error) error {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	l.Drop(servertest.Replies)
	done := make(chan error, 1)
	go func() { done <- call(ctx) }()
	require.Eventually(t, applied, servertest.Patience, time.Millisecond)
	if giveUp {
		cancel()
		defer l.Cut()
	} else {
		l.Cut()
	}
	return <-done
}

func (l lossyLink) reached(t *testing.T, session string, step uint64) func() bool {
	return func() bool {
		info, err := l.direct.Handle(session).Info(t.Context())
		return err == nil && info.GetPosition().GetStep() == step
	}
}

func vector(values ...float64) client.Tensor { return client.NewTensor(values) }

func w(values ...float64) client.Tensors { return client.Tensors{"w": vector(values...)} }

// halves is a state with η = β = ½, under which small cases can be worked by hand without rounding.
func halves(rule optimizer.Rule, parameters client.Tensors) *client.State {
	return &client.State{Rule: rule, Groups: []*client.Hyperparameters{{Lr: new(0.5), Momentum: new(0.5)}}, Parameters: parameters}
}

var create, open = servertest.Create, servertest.Open

func step(t *testing.T, s *client.Session, gradients client.Tensors, options ...client.StepOption) *client.Commit {
	t.Helper()
	commit, err := s.Step(t.Context(), gradients, options...)
	require.NoError(t, err)
	return commit
}

func digest(t *testing.T, h *client.Handle, at client.Point) string {
	t.Helper()
	sum, err := h.Digest(t.Context(), at)
	require.NoError(t, err)
	return sum
}

// requireInSync checks a session's copy against that of a session opened now with the same options.
func requireInSync(t *testing.T, c *client.Client, s *client.Session, options ...client.SessionOption) {
	t.Helper()
	fresh := open(t, c, s.Name(), options...)
	require.Equal(t, fresh.StepCount(), s.StepCount())
	require.Equal(t, fresh.Timeline(), s.Timeline())
	require.Equal(t, string(fresh.Extra()), string(s.Extra()))
	require.Equal(t, fresh.Parameters(), s.Parameters())
	require.Equal(t, fresh.Probe(), s.Probe())
	require.Equal(t, fresh.Velocity(), s.Velocity())
}
