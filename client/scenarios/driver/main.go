// Command driver makes the calls of ../scenarios.toml with the Go client. It reads one call a line, as JSON, and
// answers each with a line.
package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/optimizer"
)

type values map[string][]float64

type call struct {
	Call, By, Address, Session, Copy string
	Rule, Wire, Worker, Extra        string
	Once                             bool
	Workers, Quorum                  uint32
	Step                             uint64
	Gradients, Parameters, Buffers   values
	Add                              values
	AddBuffers                       values `json:"add_buffers"`
	Remove                           []string
}

type answer map[string]any

type handle struct {
	*client.Session
	client *client.Client
}

var causes = map[string]error{
	"damaged": client.ErrDamaged, "disk_full": client.ErrDiskFull, "displaced": client.ErrDisplaced,
	"forbidden": client.ErrForbidden, "limit": client.ErrLimit, "not_found": client.ErrNotFound,
	"stale": client.ErrStale, "timeline_changed": client.ErrTimelineChanged,
	"unauthenticated": client.ErrUnauthenticated, "unavailable": client.ErrUnavailable,
}

var halves = map[string]client.DType{"bfloat16": client.BFloat16, "float16": client.Float16}

func main() {
	handles := map[string]*handle{}
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var c call
		err := in.Decode(&c)
		if errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		if handles[c.By] == nil {
			handles[c.By] = &handle{}
		}
		result := answer{}
		if err := handles[c.By].do(context.Background(), &c, result); err != nil {
			describe(err, result)
		}
		if err := out.Encode(result); err != nil {
			log.Fatal(err)
		}
	}
}

func describe(err error, result answer) {
	result["message"], result["unknown"] = err.Error(), errors.Is(err, client.ErrOutcomeUnknown)
	for name, cause := range causes {
		if errors.Is(err, cause) {
			result["error"] = name
		}
	}
}

func (h *handle) do(ctx context.Context, c *call, result answer) (err error) {
	var commit *client.Commit
	switch c.Call {
	case "create", "open":
		err = h.begin(ctx, c)
	case "step":
		commit, err = h.Step(ctx, c.Gradients.tensors(), c.stepOptions()...)
		result["repeated"], result["late"] = commit.GetRepeated(), commit.GetLate()
	case "amend":
		_, err = h.Amend(ctx, c.stepOptions()...)
	case "refresh":
		err = h.Refresh(ctx)
	case "rewind":
		err = h.Rewind(ctx, client.AtStep(c.Step))
	case "upload":
		err = h.Upload(ctx, c.state())
	case "checkpoint":
		_, err = h.Checkpoint(ctx, "best")
	case "delete":
		err = h.Delete(ctx)
	case "fork", "import":
		err = h.copy(ctx, c)
	case "view":
		result["step"], result["extra"] = h.StepCount(), string(h.Extra())
		result["tensors"], result["probe"] = valuesOf(h.Parameters()), valuesOf(h.Probe())
	default:
		err = fmt.Errorf("there is no call %q", c.Call)
	}
	return err
}

func (h *handle) begin(ctx context.Context, c *call) (err error) {
	if h.client != nil {
		_ = h.client.Close() // It is from an earlier scenario.
	}
	retryFor := time.Minute
	if c.Once {
		retryFor = 0
	}
	h.client, err = client.Connect(ctx, c.Address, client.WithRetryTimeout(retryFor))
	if err != nil {
		return err
	}
	options := []client.SessionOption{
		client.AsWorker(c.Worker), client.SendAs(halves[c.Wire]), client.ReceiveAs(halves[c.Wire]),
	}
	if c.Call == "open" {
		h.Session, err = h.client.Open(ctx, c.Session, options...)
		return err
	}
	if c.Workers > 0 {
		rounds := &client.Rounds{Workers: c.Workers, Quorum: c.Quorum}
		options = append(options, client.WithSettings(client.Settings{Rounds: rounds}))
	}
	h.Session, err = h.client.Create(ctx, c.Session, c.state(), options...)
	return err
}

// copy makes another session and moves the handle to it, which in Python is one call.
func (h *handle) copy(ctx context.Context, c *call) (err error) {
	var file bytes.Buffer
	if c.Call == "fork" {
		_, err = h.Fork(ctx, c.Copy, client.ForkOptions{})
	} else if _, err = h.Export(ctx, &file, client.ExportOptions{}); err == nil {
		_, err = h.client.Import(ctx, c.Copy, &file, client.ImportOptions{})
	}
	if err != nil {
		return err
	}
	h.Session, err = h.client.Open(ctx, c.Copy)
	if err != nil { // A Go caller has seen the first call succeed, and so knows as much.
		return errors.Join(err, client.ErrOutcomeUnknown)
	}
	return nil
}

func (c *call) state() *client.State {
	return &client.State{
		Rule:       cmp.Or(optimizer.Rule(c.Rule), optimizer.HeavyBall),
		Groups:     []*client.Hyperparameters{{Lr: new(0.5), Momentum: new(0.5)}},
		Parameters: c.Parameters.tensors(),
	}
}

func (c *call) stepOptions() []client.StepOption {
	added := c.Add.tensors()
	for name, elements := range c.AddBuffers {
		added[name] = client.NewBuffer(elements)
	}
	options := []client.StepOption{
		client.WithParameters(c.Parameters.tensors()), client.WithParameters(c.Buffers.tensors()),
		client.WithoutTensors(c.Remove...), client.WithNewTensors(added),
	}
	if c.Extra != "" {
		options = append(options, client.WithExtra([]byte(c.Extra)))
	}
	return options
}

func (v values) tensors() client.Tensors {
	tensors := client.Tensors{}
	for name, elements := range v {
		tensors[name] = client.NewTensor(elements)
	}
	return tensors
}

func valuesOf(tensors client.Tensors) values {
	v := values{}
	for name, t := range tensors {
		v[name] = t.Values()
	}
	return v
}
