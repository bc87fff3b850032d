//go:build cluster && linux

package cluster

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/optstate/optstate/client"
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

func isUnavailable(err error) bool { return status.Code(err) == codes.Unavailable }

// loads counts the sessions of each node, among those with a prefix.
func loads(t *testing.T, c *client.Client, prefix string) map[string]int {
	sessions, err := c.Sessions(t.Context(), prefix)
	require.NoError(t, err)
	counts := map[string]int{}
	for _, s := range sessions {
		counts[s.GetNode()]++
	}
	return counts
}

func TestEverydayUse(t *testing.T) {
	f := startFleet(t, "--lease", "3s")
	c := f.connect(0)
	start := servertest.NewTwin(t, optimizer.Nesterov, modelSize).Start

	t.Run("sessions spread, also when they are made at once", func(t *testing.T) {
		var creations errgroup.Group
		for i := range 30 {
			creations.Go(func() error {
				_, err := c.Create(t.Context(), fmt.Sprint("spread-", i), start)
				return err
			})
		}
		require.NoError(t, creations.Wait())
		for _, n := range f.nodes {
			assert.InDelta(t, 10, loads(t, c, "")[n.Address], 2)
			listing := mustRun(t, "sessions", "--server", n.Address)
			assert.Equal(t, 30, strings.Count(listing, "spread-"))
			assert.Contains(t, listing, f.nodes[0].Address)
		}
	})
	t.Run("forks spread", func(t *testing.T) {
		parent := servertest.Open(t, c, "spread-0")
		servertest.Train(t, parent, 2)
		for i := range 9 {
			name := fmt.Sprint("fork-", i)
			_, err := parent.Fork(t.Context(), name, client.ForkOptions{})
			require.NoError(t, err)
			assert.Equal(t, digest(t, parent.Handle), digest(t, f.connect(i).Handle(name)))
		}
		assert.Greater(t, len(loads(t, c, "fork-")), 1)
		for i := range 9 {
			_, err := parent.Fork(t.Context(), fmt.Sprint("fork-", i), client.ForkOptions{})
			assert.ErrorIs(t, err, client.ErrExists)
		}
	})
	t.Run("a fork to a name that another node was given", func(t *testing.T) {
		for i := range 6 {
			name := fmt.Sprint("given-", i)
			_, err := bare(t, f.nodes[0].Process).LocateSession(t.Context(), &pb.LocateSessionRequest{Session: name})
			require.NoError(t, err)
			_, err = c.Handle("spread-0").Fork(t.Context(), name, client.ForkOptions{})
			require.NoError(t, err)
		}
	})
	t.Run("a stock client is told where to go", func(t *testing.T) {
		owner, other := f.owner(c.Handle("spread-1"))
		_, err := bare(t, other.Process).GetSession(t.Context(), &pb.GetSessionRequest{Session: "spread-1"})
		assert.True(t, isUnavailable(err))
		assert.ErrorContains(t, err, `session "spread-1" is served by the node at `+owner.Address)
		assert.Regexp(t, `node: +`+owner.Address, mustRun(t, "show", "spread-1", "--server", other.Address, "--retry", "0"))
	})
	t.Run("a local session moves in, even through a pipe", func(t *testing.T) {
		local := servertest.StartProcess(t)
		twin := servertest.NewTwin(t, optimizer.Adam, 1_500_000) // Its records and snapshots take several parts.
		servertest.Train(t, servertest.Create(t, servertest.Connect(t, local.Address), "moved", twin.Start), 2)
		local.Stop()
		path := filepath.Join(t.TempDir(), "moved.safetensors")
		mustRun(t, "export", "moved", path, "--data", local.Data)
		file, err := os.ReadFile(path)
		require.NoError(t, err)
		output, err := optstate(t, bytes.NewReader(file), nil, "import", "moved", "-", "--server", "127.0.0.1:1, "+f.nodes[1].Address)
		require.NoError(t, err, output)

		s := servertest.Open(t, c, "moved")
		servertest.Train(t, s, 3)
		err = s.Rewind(t.Context(), client.AtStep(4))
		require.NoError(t, err)
		require.NoError(t, s.Refresh(t.Context()))
		twin.RequireSame(s, 4)
		require.NoError(t, s.Delete(t.Context()))
		for _, key := range f.s3.Keys(t, f.location) {
			assert.NotContains(t, key, "/moved/")
		}
	})
	t.Run("names that nobody uses are let go", func(t *testing.T) {
		api := bare(t, f.nodes[0].Process)
		_, err := api.LocateSession(t.Context(), &pb.LocateSessionRequest{Session: "given-0"})
		require.NoError(t, err)
		require.Eventually(t, func() bool { return loads(t, c, "given-0")[""] == 1 }, recovery, 100*time.Millisecond)
		assert.Zero(t, loads(t, c, "spread-")[""])
	})
}

func TestDamageIsFoundAndRecoveredFrom(t *testing.T) {
	store, location := clustertest.StartS3(t, "127.0.0.1", t.TempDir()), clustertest.NewLocation()
	p := clustertest.NewServer(t, store.Address, location)
	p.Start()
	twin := servertest.NewTwin(t, optimizer.HeavyBall, modelSize)
	s := servertest.Create(t, servertest.Connect(t, p.Address), "run", twin.Start)
	servertest.Train(t, s, 5)
	p.Kill()
	var key string
	for _, found := range store.Keys(t, location) {
		if strings.HasPrefix(found, "v1/log/") && strings.HasSuffix(found, "-5") { // That is step 4.
			key = strings.TrimPrefix(location, "s3://"+clustertest.Bucket+"/") + "/" + found
		}
	}
	_, err := store.Client.PutObject(t.Context(), &s3.PutObjectInput{Bucket: new(clustertest.Bucket), Key: &key, Body: strings.NewReader("")})
	require.NoError(t, err)
	p.Start()

	err = s.Refresh(t.Context())
	require.ErrorIs(t, err, client.ErrDamaged)
	assert.ErrorContains(t, err, key)
	recovery, err := s.Recover(t.Context(), 3)
	require.NoError(t, err)
	assert.Len(t, store.Keys(t, strings.TrimSuffix(recovery.GetKeptIn(), "/")), 3, "steps 4 and 5, and the takeover")
	p.Crash()
	require.NoError(t, s.Refresh(t.Context()))
	servertest.Train(t, s, 3)
	twin.RequireSame(s, 6)
	assert.Contains(t, mustRun(t, "steps", "run", "--server", p.Address, "--json"), `"step": 2`)
	mustRun(t, "verify", "run", "--server", p.Address)
}

func TestMistakesAreNamed(t *testing.T) {
	f := newFleet(t)
	f.add().Start()
	closed := servertest.NewProxy(t, f.etcd.Address)
	closed.Refuse(true)
	serve := "serve --listen 127.0.0.1:0 --data " + f.location
	for command, want := range map[string]string{
		"serve --listen 127.0.0.1:0 --etcd " + f.etcd.Address:                                 "give --data s3://",
		"serve --listen 127.0.0.1:0 --data gs://runs":                                         "s3://BUCKET/PREFIX",
		"serve --listen 127.0.0.1:0 --data s3:/runs":                                          "s3://BUCKET/PREFIX",
		"sessions --data " + f.location:                                                       "--server",
		serve + " --etcd=":                                                                    "--etcd is empty",
		serve + " --advertise localhost:1":                                                    "go with --etcd",
		serve + " --advertise 0.0.0.0:1 --etcd " + f.etcd.Address:                             "--advertise",
		serve + " --lease 1500ms --etcd " + f.etcd.Address:                                    "whole seconds",
		serve + " --lease 2s --etcd " + closed.Address:                                        "etcd at " + closed.Address + ": it does not answer",
		serve + " --lease 2s --advertise " + f.nodes[0].Address + " --etcd " + f.etcd.Address: "another node has the address",
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			output, err := optstate(t, nil, clustertest.Env(f.s3.Address), strings.Fields(command)...)
			assert.Error(t, err)
			assert.Contains(t, output, want)
		})
	}
}
