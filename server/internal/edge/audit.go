package edge

import (
	"context"
	"fmt"
	"path"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/api"
	"github.com/optstate/optstate/server/internal/fault"
)

// The log names the token behind each change, but for steps, contributions and saves, which the history records.

// loggedFields are those of a request that say what it changes.
var loggedFields = []protoreflect.Name{"session", "new_session",
	"name", "worker", "step", "replace", "override", "force"}

func isChange(method string) bool {
	return roles[method] >= access.Worker && method != pb.OptimizerService_Heartbeat_FullMethodName
}

// audit logs a call that made its change, or may have.
func (e *Edge) audit(ctx context.Context, change string, details []any, err error) {
	message := "a change was made"
	if fault.Has(api.Refusal(err), pb.Reason_REASON_OUTCOME_UNKNOWN) {
		message = "a change may have been made"
	} else if err != nil {
		return
	}
	fields := []any{"change", change}
	if key := access.KeyOf(ctx); key != nil {
		fields = append(fields, "token", key.Name)
	}
	client, _ := peer.FromContext(ctx)
	e.config.Logger.Info(message, append(append(fields, "peer", client.Addr.String()), details...)...)
}

func detailsOf(request proto.Message) (details []any) {
	message := request.ProtoReflect()
	for _, name := range loggedFields {
		if field := message.Descriptor().Fields().ByName(name); field != nil && message.Has(field) {
			details = append(details, string(name), fmt.Sprintf("%.130v", message.Get(field).String()))
		}
	}
	return details
}

func (e *Edge) auditUnary(
	ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	response, err := handler(ctx, request)
	if isChange(info.FullMethod) {
		e.audit(ctx, path.Base(info.FullMethod), detailsOf(wire.MessageOf(request)), err)
	}
	return response, err
}

func (e *Edge) auditStream(
	service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler,
) error {
	if !isChange(info.FullMethod) {
		return handler(service, stream)
	}
	audited := &auditedStream{ServerStream: stream, edge: e, method: path.Base(info.FullMethod)}
	err := handler(service, audited)
	if !info.IsServerStream && !audited.onlyResumed {
		e.audit(stream.Context(), audited.method, audited.details, err)
	}
	return err
}

// auditedStream follows a stream's requests. A stream that is answered once is one change. The others carry steps or
// saves, and among them amendments and checkpoints.
type auditedStream struct {
	grpc.ServerStream
	edge   *Edge
	method string
	// details describe the request that is being received.
	details               []any
	override, onlyResumed bool
	// amendment is the header of the current step, if that is one. amended is the last one's session and timeline.
	amendment   *pb.StepHeader
	amended     [2]string
	checkpoints []*pb.NewCheckpoint
}

func (s *auditedStream) RecvMsg(target any) error {
	if err := s.ServerStream.RecvMsg(target); err != nil {
		return err
	}
	switch m := wire.MessageOf(target).(type) {
	case *pb.StepRequest:
		if header := m.GetHeader(); header.GetAmend() {
			s.amendment = header
		} else if header != nil {
			s.amendment = nil
		}
	case *pb.SaveRequest:
		if header := m.GetHeader(); header != nil {
			s.details = []any{"session", header.GetSession()}
		}
		if commit := m.GetCommit(); commit != nil {
			s.checkpoints = commit.GetCheckpoints()
		}
	default:
		if s.details == nil {
			creation, _ := m.(*pb.CreateSessionRequest)
			s.details, s.override = detailsOf(m), creation.GetOverride()
		}
	}
	return nil
}

func (s *auditedStream) SendMsg(response any) error {
	switch m := wire.MessageOf(response).(type) {
	case *pb.CreateSessionResponse:
		s.onlyResumed = m.GetResumed() && !s.override
	case *pb.StepResponse:
		if m.GetCommit() != nil && s.amendment != nil {
			s.auditAmendment(m.GetCommit())
		}
	case *pb.SaveResponse:
		if m.GetSaved() != nil {
			for _, checkpoint := range s.checkpoints {
				s.edge.audit(s.Context(), "CreateCheckpoint", append(detailsOf(checkpoint), s.details...), nil)
			}
		}
	}
	return s.ServerStream.SendMsg(response)
}

// auditAmendment passes over those after the first that only record a loop's progress, as each iteration may.
func (s *auditedStream) auditAmendment(commit *pb.Commit) {
	h := s.amendment
	place := [2]string{h.GetSession(), commit.GetPosition().GetTimeline()}
	if place != s.amended || h.GetRestart() || len(h.GetAddTensors())+len(h.GetRemoveTensors()) > 0 ||
		h.GetHyperparameters() != nil || len(h.GetGroups()) > 0 {
		s.edge.audit(s.Context(), "Amend", detailsOf(h), nil)
	}
	s.amended = place
}
