package edge

import (
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/limit"
)

// contributorCalls are all of the service that a contributor may call, within what checkContributor allows.
var contributorCalls = []string{
	pb.OptimizerService_LocateSession_FullMethodName,
	pb.OptimizerService_GetSession_FullMethodName,
	pb.OptimizerService_DownloadState_FullMethodName,
	pb.OptimizerService_GetDigest_FullMethodName,
	pb.OptimizerService_CreateSession_FullMethodName,
	pb.OptimizerService_Join_FullMethodName,
	pb.OptimizerService_Heartbeat_FullMethodName,
	pb.OptimizerService_Step_FullMethodName,
	pb.OptimizerService_Leave_FullMethodName,
}

func mayCall(role access.Role, method string, needed access.Role) bool {
	if role == access.Contributor {
		return !limit.IsOurs(method) || slices.Contains(contributorCalls, method)
	}
	return role >= needed
}

// checkContributor keeps a contributor to the current state and to its own worker, and leaves other workers' harness
// state out of its downloads. The handler of CreateSession refuses to make a session for it.
func checkContributor(key *access.Key, message proto.Message, first bool) error {
	refuse := func(action string) error {
		return forbidden("token %q has the role contributor, which may not %s", key.Name, action)
	}
	switch m := message.(type) {
	case *pb.StepRequest:
		h := m.GetHeader()
		if h == nil {
			return nil
		}
		// Alone in a round, it could otherwise undo the bounds on its contribution with a learning rate.
		sets := func(group *pb.Hyperparameters) bool { return proto.Size(group) > 0 }
		if sets(h.GetHyperparameters()) || slices.ContainsFunc(h.GetGroups(), sets) {
			return refuse("change hyperparameters; that takes the role worker")
		}
		if h.GetAmend() || h.GetRestart() || len(h.GetAddTensors())+len(h.GetRemoveTensors()) > 0 {
			return refuse("amend a session")
		}
		message = h
	case *pb.CreateSessionRequest:
		if first && (!m.GetResume() || m.GetOverride()) {
			return refuse("create or override a session; open or resume one that exists")
		}
	case *pb.LeaveRequest:
		if m.GetForce() {
			return refuse("evict a worker")
		}
	case *pb.DownloadStateRequest:
		m.OmitWorkerExtra = true
	}
	if m, ok := message.(interface{ GetAt() *pb.Point }); ok && m.GetAt().GetPoint() != nil {
		return refuse("read any state but the current one")
	}
	if m, ok := message.(interface{ GetWorker() string }); ok && m.GetWorker() != key.WorkerName() {
		return refuse("act as anyone but the worker " + key.WorkerName())
	}
	return nil
}
