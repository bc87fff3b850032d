package edge

import (
	"context"
	"path/filepath"
	"regexp"
	"strings"

	"google.golang.org/grpc"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/api"
	"github.com/optstate/optstate/server/internal/fault"
)

// Where the server keeps its data, and what its storage says when it fails, are for admins and the log.

const hiddenPlace = "a stored file"

// place matches a path or a URL, which may hold spaces, up to where a message goes on.
var place = regexp.MustCompile(`(^|[\s"(])(/|[a-z0-9]+://).*?(: | at offset |; |"|\n|$)`)

func seesPlaces(ctx context.Context) bool {
	key := access.KeyOf(ctx)
	return key == nil || key.Role == access.Admin
}

func (e *Edge) hidePlaces(text string) string {
	if data := e.config.Data; data != "" { // Its own name may hold what ends a path.
		if absolute, err := filepath.Abs(data); err == nil {
			text = strings.ReplaceAll(text, absolute+"/", "/")
		}
	}
	return place.ReplaceAllString(text, "${1}"+hiddenPlace+"${3}")
}

// redactError logs what it keeps from the client.
func (e *Edge) redactError(ctx context.Context, err error) error {
	refusal := api.Refusal(err)
	if refusal == nil || seesPlaces(ctx) {
		return err
	}
	public := *refusal
	switch {
	case refusal.Public != "":
		public.Message = refusal.Public
	case fault.Has(refusal, pb.Reason_REASON_DAMAGED, pb.Reason_REASON_INTERRUPTED, pb.Reason_REASON_OUTCOME_UNKNOWN):
		public.Message = e.hidePlaces(refusal.Message)
	}
	if public.Message != refusal.Message && e.logBudget.Allow() {
		e.config.Logger.Warn("a call met trouble with stored data",
			"token", access.KeyOf(ctx).Name, "error", refusal.Message)
	}
	return &public
}

func (e *Edge) redactResponse(response any) {
	var sessions []*pb.Session
	switch m := response.(type) {
	case *pb.VerifySessionResponse:
		for i, problem := range m.GetProblems() {
			e.config.Logger.Error("verifying found damage", "problem", problem)
			m.Problems[i] = e.hidePlaces(problem)
		}
	case *pb.ListSessionsResponse:
		sessions = m.GetSessions()
	case interface{ GetSession() *pb.Session }:
		sessions = []*pb.Session{m.GetSession()}
	}
	for _, session := range sessions {
		if session.GetDamage() != "" {
			session.Damage = e.hidePlaces(session.GetDamage())
		}
	}
}

func (e *Edge) redactUnary(
	ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	response, err := handler(ctx, request)
	if err == nil && !seesPlaces(ctx) {
		e.redactResponse(response)
	}
	return response, e.redactError(ctx, err)
}

func (e *Edge) redactStream(
	service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler,
) error {
	if seesPlaces(stream.Context()) {
		return handler(service, stream)
	}
	return e.redactError(stream.Context(), handler(service, redactedStream{stream, e}))
}

type redactedStream struct {
	grpc.ServerStream
	edge *Edge
}

func (s redactedStream) SendMsg(response any) error {
	s.edge.redactResponse(response)
	return s.ServerStream.SendMsg(response)
}
