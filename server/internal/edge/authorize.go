package edge

import (
	"context"
	"errors"
	"regexp"
	"strings"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	reflectionalphapb "google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/limit"
)

// roles is the least role that may make each call. Nobody with a token may make one that is not here.
// A contributor stands apart, and has the calls in contributorCalls.
//
// A worker may replace the current state, as resuming from a harness's own checkpoint does, since the old one
// stays as a checkpoint. It cannot remove a session, a named checkpoint, or history that retention covers.
var roles = map[string]access.Role{
	healthpb.Health_Check_FullMethodName:                                   access.Read,
	healthpb.Health_List_FullMethodName:                                    access.Read,
	healthpb.Health_Watch_FullMethodName:                                   access.Read,
	reflectionpb.ServerReflection_ServerReflectionInfo_FullMethodName:      access.Read,
	reflectionalphapb.ServerReflection_ServerReflectionInfo_FullMethodName: access.Read,

	pb.OptimizerService_GetSession_FullMethodName:      access.Read,
	pb.OptimizerService_ListSessions_FullMethodName:    access.Read,
	pb.OptimizerService_LocateSession_FullMethodName:   access.Read,
	pb.OptimizerService_DownloadState_FullMethodName:   access.Read,
	pb.OptimizerService_Load_FullMethodName:            access.Read,
	pb.OptimizerService_GetTicket_FullMethodName:       access.Read,
	pb.OptimizerService_GetDigest_FullMethodName:       access.Read,
	pb.OptimizerService_ListCheckpoints_FullMethodName: access.Read,
	pb.OptimizerService_Export_FullMethodName:          access.Read,
	pb.OptimizerService_Backup_FullMethodName:          access.Read,
	pb.OptimizerService_ListSteps_FullMethodName:       access.Read,
	pb.OptimizerService_ListWorkers_FullMethodName:     access.Read,
	pb.OptimizerService_GetCurve_FullMethodName:        access.Read,
	pb.OptimizerService_InspectStep_FullMethodName:     access.Read,
	pb.OptimizerService_VerifySession_FullMethodName:   access.Read,

	pb.OptimizerService_CreateSession_FullMethodName:    access.Worker,
	pb.OptimizerService_Step_FullMethodName:             access.Worker,
	pb.OptimizerService_Save_FullMethodName:             access.Worker,
	pb.OptimizerService_UploadState_FullMethodName:      access.Worker,
	pb.OptimizerService_CreateCheckpoint_FullMethodName: access.Worker,
	pb.OptimizerService_Rewind_FullMethodName:           access.Worker,
	pb.OptimizerService_Fork_FullMethodName:             access.Worker,
	pb.OptimizerService_Import_FullMethodName:           access.Worker,
	pb.OptimizerService_Join_FullMethodName:             access.Worker,
	pb.OptimizerService_Leave_FullMethodName:            access.Worker,
	pb.OptimizerService_Heartbeat_FullMethodName:        access.Worker,

	pb.OptimizerService_UpdateSession_FullMethodName:    access.Admin,
	pb.OptimizerService_DeleteSession_FullMethodName:    access.Admin,
	pb.OptimizerService_DeleteCheckpoint_FullMethodName: access.Admin,
	pb.OptimizerService_Restore_FullMethodName:          access.Admin,
	pb.OptimizerService_RecoverSession_FullMethodName:   access.Admin,
}

// movingCheckpoint matches the names that a training loop is expected to move. Moving another is deleting it.
var movingCheckpoint = regexp.MustCompile(`^(best|last|latest)($|[._-])`)

// Authenticate returns nil if a token is valid, or if the server asks for none. Otherwise it returns a gRPC status.
func (e *Edge) Authenticate(token string) error {
	_, err := e.identify(token)
	return e.toStatus(err)
}

// identify returns no key and no error if the server asks for no tokens.
func (e *Edge) identify(token string) (*access.Key, error) {
	if e.keyring == nil {
		return nil, nil
	}
	token = strings.TrimSpace(token)
	if token == "" {
		return nil, fault.New(pb.Reason_REASON_UNAUTHENTICATED,
			"this server needs a bearer token, and none was sent; its operator makes one with `optstate token create`")
	}
	if key := e.keyring.Find(token); key != nil {
		return key, nil
	}
	return nil, fault.New(pb.Reason_REASON_UNAUTHENTICATED,
		"the token is not one of this server's: it is mistyped, or has been revoked")
}

// authenticate checks all that is known before a call's first message.
func (e *Edge) authenticate(ctx context.Context) (context.Context, error) {
	method, _ := grpc.Method(ctx)
	if refusal := refusalOf(ctx); refusal != nil &&
		!strings.HasPrefix(method, "/"+healthpb.Health_ServiceDesc.ServiceName+"/") {
		return nil, forbidden("%v", refusal)
	}
	token, _ := auth.AuthFromMD(ctx, "bearer") // A header of another kind is no token.
	if token == "" && method == healthpb.Health_Check_FullMethodName {
		return ctx, nil // Probes have no token. A client that connects learns here that its own is wrong.
	}
	key, err := e.identify(token)
	if key == nil {
		return ctx, err
	}
	logging.AddFields(ctx, logging.Fields{"token", key.Name})
	name := method[strings.LastIndex(method, "/")+1:]
	if needed, known := roles[method]; !known {
		return nil, forbidden("no role may call %s", name)
	} else if !mayCall(key.Role, method, needed) {
		return nil, forbidden("token %q has the role %s, and %s needs %s", key.Name, key.Role, name, needed)
	}
	return access.WithKey(ctx, key), nil
}

func forbidden(format string, args ...any) error {
	return fault.New(pb.Reason_REASON_FORBIDDEN, format, args...)
}

func checkScope(key *access.Key, session string) error {
	if key.Covers(session) {
		return nil
	}
	return forbidden("token %q covers only sessions whose names begin with %q, and not %.130q", key.Name, key.Prefix,
		session)
}

// authorize checks the sessions that a message names, and narrows a listing to those that the key covers.
func authorize(key *access.Key, message proto.Message, first bool) error {
	if key.Role == access.Contributor {
		if err := checkContributor(key, message, first); err != nil {
			return err
		}
	}
	switch m := message.(type) {
	case *pb.StepRequest:
		if m.GetHeader() == nil {
			return nil
		}
		return checkScope(key, m.GetHeader().GetSession())
	case *pb.SaveRequest:
		if m.GetHeader() == nil {
			return nil
		}
		return checkScope(key, m.GetHeader().GetSession())
	case *pb.ListSessionsRequest:
		if strings.HasPrefix(key.Prefix, m.GetPrefix()) {
			m.Prefix = key.Prefix
		}
		return checkScope(key, m.GetPrefix())
	case *pb.LocateSessionRequest:
		if m.GetSession() == "" {
			return nil
		}
	case *pb.ForkRequest:
		if err := checkScope(key, m.GetNewSession()); err != nil {
			return err
		}
	case *pb.CreateCheckpointRequest:
		if m.GetReplace() && key.Role < access.Admin && !movingCheckpoint.MatchString(m.GetName()) {
			return forbidden(`token %q has the role %s, which may replace only checkpoints such as "best", "last", `+
				`"latest" and "best-loss"; choose a new name, or one of those`,
				key.Name, key.Role)
		}
	}
	if named, ok := message.(interface{ GetSession() string }); !ok {
		return checkScope(key, "") // What is about no one session is about all.
	} else if first { // Handlers take the name from the first message alone.
		return checkScope(key, named.GetSession())
	}
	return nil
}

func authorizeUnary(
	ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	key := access.KeyOf(ctx)
	if key == nil || !limit.IsOurs(info.FullMethod) {
		return handler(ctx, request)
	}
	if err := authorize(key, wire.MessageOf(request), true); err != nil {
		return nil, err
	}
	return handler(ctx, request)
}

// authorizeStream needs the guard, through which it ends the stream when the token is revoked.
func authorizeStream(
	service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler,
) error {
	key, guard := access.KeyOf(stream.Context()), limit.GuardOf(stream.Context())
	if key == nil {
		return handler(service, stream)
	}
	defer context.AfterFunc(key.Valid, func() {
		cause := fault.New(pb.Reason_REASON_REVOKED, "token %q has been revoked", key.Name)
		if errors.Is(context.Cause(key.Valid), access.ErrChanged) {
			cause = fault.New(pb.Reason_REASON_OUTCOME_UNKNOWN,
				"what token %q allows has been changed; repeat the request with the same id", key.Name)
		}
		guard.Trip(cause)
	})()
	if limit.IsOurs(info.FullMethod) {
		stream = &authorizedStream{ServerStream: stream, key: key}
	}
	return handler(service, stream)
}

type authorizedStream struct {
	grpc.ServerStream
	key   *access.Key
	begun bool
}

func (a *authorizedStream) RecvMsg(target any) error {
	if err := a.ServerStream.RecvMsg(target); err != nil {
		return err
	}
	first := !a.begun
	a.begun = true
	return authorize(a.key, wire.MessageOf(target), first)
}
