package client

import (
	"cmp"
	"maps"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
)

// SessionOption configures [Client.Create] and [Client.Open].
type SessionOption func(*sessionConfig)

type sessionConfig struct {
	workerConfig
	resume, override bool
	settings         *Settings
	worker           string
	onWait           func(*Round)
	velocity         bool
	sendAs, replyAs  DType
	chunkBytes       int
}

// Resume makes [Client.Create] open the session if it exists. The server's state then stands, and a rule,
// tensors or hyperparameters that differ from those at its creation are refused with [ErrResumeMismatch].
func Resume() SessionOption { return func(c *sessionConfig) { c.resume = true } }

// Override is [Resume], but adopts a rule, tensors or hyperparameters that differ. The session keeps its
// step, its harness state, and what still fits of its tensors.
func Override() SessionOption { return func(c *sessionConfig) { c.resume, c.override = true, true } }

// WithSettings sets the durability, retention and rounds of a session that [Client.Create] starts.
func WithSettings(settings Settings) SessionOption {
	return func(c *sessionConfig) { c.settings = &settings }
}

// AsWorker joins a session with rounds under a name, and displaces whoever held it.
func AsWorker(name string) SessionOption { return func(c *sessionConfig) { c.worker = name } }

// OnWait tells a worker, inside [Session.Step] and on its goroutine, whom it is waiting for.
func OnWait(report func(*Round)) SessionOption { return func(c *sessionConfig) { c.onWait = report } }

// WithVelocity has every step's answer carry the velocity, for [Session.Velocity].
func WithVelocity() SessionOption { return func(c *sessionConfig) { c.velocity = true } }

// SendAs rounds gradients to [BFloat16] or [Float16] on the wire.
func SendAs(half DType) SessionOption { return func(c *sessionConfig) { c.sendAs = half } }

// ReceiveAs rounds the session's copy of the parameters to [BFloat16] or [Float16] on the wire. The server's
// state keeps its precision, and buffers keep theirs.
func ReceiveAs(half DType) SessionOption { return func(c *sessionConfig) { c.replyAs = half } }

// WithChunkBytes sets the most tensor bytes in one message, from 1 KiB to 1 MiB. It changes no result.
func WithChunkBytes(bytes int) SessionOption { return func(c *sessionConfig) { c.chunkBytes = bytes } }

func newSessionConfig(options []SessionOption) (config sessionConfig, err error) {
	for _, option := range options {
		option(&config)
	}
	for _, encoding := range []DType{config.sendAs, config.replyAs} {
		if encoding != 0 && !tensor.IsHalf(encoding) {
			return config, invalid("the wire cannot round to %s, only to bfloat16 or float16",
				tensor.TypeName(encoding))
		}
	}
	if n := config.chunkBytes; n != 0 && (n < wire.MinChunkBytes || n > wire.MaxChunkBytes) {
		return config, invalid("chunks cannot have %d bytes, only %d to %d", n, wire.MinChunkBytes, wire.MaxChunkBytes)
	}
	return config, nil
}

// defaultChunkBytes lets a chunk stay in the CPU's cache, and adds little to a step on a slow link. With its
// framing, a message fits a pooled buffer of 256 KiB.
const defaultChunkBytes = 255 << 10

func (c *sessionConfig) format(encoding DType) *pb.Format {
	return &pb.Format{Encoding: encoding, ChunkBytes: uint32(cmp.Or(c.chunkBytes, defaultChunkBytes))}
}

// StepOption adds to what [Session.Step] or [Session.Amend] commits.
type StepOption func(*stepRequest)

// WithLR sets the learning rate of every group, from this step on.
func WithLR(lr float64) StepOption { return WithHyperparameters(&Hyperparameters{Lr: &lr}) }

// WithHyperparameters changes every group, from this step on.
func WithHyperparameters(changes *Hyperparameters) StepOption {
	return func(r *stepRequest) { overlay(&r.header.Hyperparameters, changes) }
}

// WithGroup changes one group, from this step on and over [WithHyperparameters]. An index past the last
// group adds one.
func WithGroup(index uint32, changes *Hyperparameters) StepOption {
	return func(r *stepRequest) {
		for len(r.header.Groups) <= int(index) {
			r.header.Groups = append(r.header.Groups, &Hyperparameters{})
		}
		overlay(&r.header.Groups[index], changes)
	}
}

// WithParameters replaces parameters before the update, or sets buffers. Under nesterov new parameters
// move the probe, so give them to [Session.Amend] and take the gradient afterwards.
func WithParameters(values Tensors) StepOption {
	return func(r *stepRequest) { r.replaced = union(r.replaced, values) }
}

// WithNewTensors adds tensors before the update, which may already have gradients for them.
func WithNewTensors(parameters Tensors) StepOption {
	return WithNewState(&State{Parameters: parameters})
}

// WithNewState is [WithNewTensors] for tensors that bring their velocity or moments. It reads only the tensors.
func WithNewState(state *State) StepOption {
	return func(r *stepRequest) {
		added := r.added.stored()
		for i, given := range state.stored() {
			*added[i].tensors = union(*added[i].tensors, *given.tensors)
		}
	}
}

// WithoutTensors drops tensors with all their slots, before any are added. A name that is also added starts
// afresh, and may have another shape or type.
func WithoutTensors(names ...string) StepOption {
	return func(r *stepRequest) { r.header.RemoveTensors = append(r.header.RemoveTensors, names...) }
}

// WithRestart zeroes every tensor's velocity after the update.
func WithRestart() StepOption { return func(r *stepRequest) { r.header.Restart = true } }

// Unfinished says that a later step or amendment ends this iteration. No checkpoint, export, fork or rewind
// names the state in between.
func Unfinished() StepOption { return func(r *stepRequest) { r.header.Unfinished = true } }

// Noised says that the gradients have noise for differential privacy. [Info] counts such steps, and no rewind
// lowers that count.
func Noised() StepOption { return func(r *stepRequest) { r.header.Noised = true } }

// WithExtra replaces the harness state, or a worker's own, with up to 1 MiB.
func WithExtra(extra []byte) StepOption {
	// Never nil, which would leave the old state in place.
	return func(r *stepRequest) { r.header.Extra = append([]byte{}, extra...) }
}

// WithMetric records a named number, such as the loss, with the step.
func WithMetric(name string, value float64) StepOption {
	return func(r *stepRequest) {
		if r.header.Metrics == nil {
			r.header.Metrics = map[string]float64{}
		}
		r.header.Metrics[name] = value
	}
}

// WithWeight sets the weight of a worker's contribution in its round's mean. The default is 1.
func WithWeight(weight float64) StepOption { return func(r *stepRequest) { r.header.Weight = &weight } }

func overlay(dst **Hyperparameters, changes *Hyperparameters) {
	if *dst == nil {
		*dst = &Hyperparameters{}
	}
	proto.Merge(*dst, changes)
}

func union(old, more Tensors) Tensors {
	if len(old) == 0 {
		return more
	}
	both := maps.Clone(old)
	maps.Copy(both, more)
	return both
}
