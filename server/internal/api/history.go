package api

import (
	"context"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/stepio"
)

func (s *Service) CreateCheckpoint(
	ctx context.Context, request *pb.CreateCheckpointRequest,
) (*pb.CreateCheckpointResponse, error) {
	checkpoint, err := with(ctx, s, request, func(entry *registry.Entry) (*pb.Checkpoint, error) {
		return entry.Run.Checkpoint(ctx, stepio.RequestOf(request), request.GetName(), request.GetReplace())
	})
	return &pb.CreateCheckpointResponse{Checkpoint: checkpoint}, err
}

func (s *Service) ListCheckpoints(
	ctx context.Context, request *pb.ListCheckpointsRequest,
) (*pb.ListCheckpointsResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.ListCheckpointsResponse, error) {
		view, err := entry.Run.View(ctx)
		if err != nil {
			return nil, err
		}
		return &pb.ListCheckpointsResponse{Checkpoints: view.Ledger.DescribeCheckpoints()}, nil
	})
}

func (s *Service) DeleteCheckpoint(
	ctx context.Context, request *pb.DeleteCheckpointRequest,
) (*pb.DeleteCheckpointResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.DeleteCheckpointResponse, error) {
		return &pb.DeleteCheckpointResponse{}, entry.Run.DeleteCheckpoint(ctx, stepio.RequestOf(request),
			request.GetName())
	})
}

func (s *Service) Rewind(ctx context.Context, request *pb.RewindRequest) (*pb.RewindResponse, error) {
	described, err := with(ctx, s, request, func(entry *registry.Entry) (*pb.Session, error) {
		return describeChanged(ctx, entry, entry.Run.Rewind(ctx, stepio.RequestOf(request), request.GetTo()))
	})
	return &pb.RewindResponse{Session: described}, err
}

func (s *Service) ListSteps(ctx context.Context, request *pb.ListStepsRequest) (*pb.ListStepsResponse, error) {
	steps, err := with(ctx, s, request, func(entry *registry.Entry) ([]*pb.StepSummary, error) {
		return entry.Run.Steps(ctx, request)
	})
	return &pb.ListStepsResponse{Steps: steps}, err
}

func (s *Service) GetCurve(ctx context.Context, request *pb.GetCurveRequest) (*pb.GetCurveResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.GetCurveResponse, error) {
		return entry.Run.Curves(ctx, request)
	})
}

func (s *Service) InspectStep(ctx context.Context, request *pb.InspectStepRequest) (*pb.InspectStepResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.InspectStepResponse, error) {
		return entry.Run.Inspect(ctx, request)
	})
}

func (s *Service) VerifySession(
	ctx context.Context, request *pb.VerifySessionRequest,
) (*pb.VerifySessionResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.VerifySessionResponse, error) {
		return entry.Run.Verify(ctx)
	})
}

func (s *Service) RecoverSession(
	ctx context.Context, request *pb.RecoverSessionRequest,
) (*pb.RecoverSessionResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.RecoverSessionResponse, error) {
		keptIn, err := entry.Run.Recover(ctx, request.GetStep())
		described, err := describeChanged(ctx, entry, err)
		return &pb.RecoverSessionResponse{Session: described, KeptIn: keptIn}, err
	})
}
