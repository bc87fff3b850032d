package web

import (
	"math"
	"net/http"
	"strings"

	"google.golang.org/grpc"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

// anySize lifts gRPC's 4 MiB, which the description of a session with very many tensors exceeds.
var anySize = grpc.MaxCallRecvMsgSize(math.MaxInt32)

// listedSession is what the list shows of a session. The page holds one for each, so it is kept short.
type listedSession struct {
	Name string `json:"name"`
	ID   string `json:"id"`
	Rule string `json:"rule"`
	Step uint64 `json:"step"`
	// Created and Updated are milliseconds since 1970.
	Created    int64  `json:"created"`
	Updated    int64  `json:"updated"`
	Workers    uint32 `json:"workers,omitempty"`
	Elastic    bool   `json:"elastic,omitempty"`
	Parent     string `json:"parent,omitempty"`
	ParentID   string `json:"parentId,omitempty"`
	ParentStep uint64 `json:"parentStep,omitempty"`
	Node       string `json:"node,omitempty"`
	Damaged    bool   `json:"damaged,omitempty"`
}

type sessionPage struct {
	Sessions []listedSession `json:"sessions"`
	Next     string          `json:"next"`
}

// listSessions returns a page of the list, which loads no session.
func (p *page) listSessions(r *http.Request) (any, error) {
	listed, err := p.Client.ListSessions(r.Context(), &pb.ListSessionsRequest{
		PageToken: sendable(r.URL.Query().Get("page")),
	})
	if err != nil {
		return nil, err
	}
	result := sessionPage{Sessions: make([]listedSession, len(listed.GetSessions())), Next: listed.GetNextPageToken()}
	for i, s := range listed.GetSessions() {
		result.Sessions[i] = listedOf(s)
	}
	return result, nil
}

func listedOf(s *pb.Session) listedSession {
	rounds, parent := s.GetSettings().GetRounds(), s.GetParent()
	return listedSession{
		Name: s.GetName(), ID: s.GetId(), Rule: s.GetRule(), Step: s.GetPosition().GetStep(),
		Created: s.GetCreateTime().AsTime().UnixMilli(), Updated: s.GetUpdateTime().AsTime().UnixMilli(),
		Workers: rounds.GetWorkers(), Elastic: rounds != nil && rounds.GetWorkers() == 0,
		Parent: parent.GetSession(), ParentID: parent.GetId(), ParentStep: parent.GetStep(),
		Node: s.GetNode(), Damaged: s.GetDamage() != "",
	}
}

// getSession leaves out the tensors, which may be many and seldom change.
func (p *page) getSession(r *http.Request) (any, error) {
	session, err := p.describe(r)
	if err != nil {
		return nil, err
	}
	session.Tensors = nil
	return session, nil
}

func (p *page) listTensors(r *http.Request) (any, error) {
	session, err := p.describe(r)
	return &pb.Session{Tensors: session.GetTensors()}, err
}

func (p *page) describe(r *http.Request) (*pb.Session, error) {
	described, err := p.Client.GetSession(r.Context(), &pb.GetSessionRequest{Session: sessionName(r)}, anySize)
	return described.GetSession(), err
}

func sessionName(r *http.Request) string { return sendable(r.PathValue("name")) }

// sendable replaces what protobuf refuses in a string, so that the server can say what is wrong with it.
func sendable(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }
