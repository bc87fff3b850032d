package api

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"strings"
	"syscall"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/placement"
	"github.com/optstate/optstate/server/store"
)

// maxMessageBytes keeps a status within the 8 KiB that other gRPC implementations accept as trailers.
const maxMessageBytes = 1200

// ErrInternal is all that a client learns of a failure that nobody foresaw.
var ErrInternal = fault.New(pb.Reason_REASON_INTERNAL, "the server failed; its log has the details")

var reasonCodes = map[pb.Reason]codes.Code{
	pb.Reason_REASON_INVALID:              codes.InvalidArgument,
	pb.Reason_REASON_NOT_FINITE:           codes.InvalidArgument,
	pb.Reason_REASON_LIMIT:                codes.ResourceExhausted,
	pb.Reason_REASON_SESSION_NOT_FOUND:    codes.NotFound,
	pb.Reason_REASON_SESSION_EXISTS:       codes.AlreadyExists,
	pb.Reason_REASON_RESUME_MISMATCH:      codes.FailedPrecondition,
	pb.Reason_REASON_STALE_STEP:           codes.FailedPrecondition,
	pb.Reason_REASON_TIMELINE_CHANGED:     codes.FailedPrecondition,
	pb.Reason_REASON_REQUEST_REUSED:       codes.FailedPrecondition,
	pb.Reason_REASON_DISPLACED:            codes.Aborted,
	pb.Reason_REASON_ROUND_DISCARDED:      codes.Aborted,
	pb.Reason_REASON_CHECKPOINT_NOT_FOUND: codes.NotFound,
	pb.Reason_REASON_CHECKPOINT_EXISTS:    codes.AlreadyExists,
	pb.Reason_REASON_STEP_NOT_KEPT:        codes.OutOfRange,
	pb.Reason_REASON_DAMAGED:              codes.DataLoss,
	pb.Reason_REASON_DISK_FULL:            codes.ResourceExhausted,
	pb.Reason_REASON_INTERRUPTED:          codes.Unavailable,
	pb.Reason_REASON_OUTCOME_UNKNOWN:      codes.Unavailable,
	pb.Reason_REASON_UNAUTHENTICATED:      codes.Unauthenticated,
	pb.Reason_REASON_FORBIDDEN:            codes.PermissionDenied,
	pb.Reason_REASON_REVOKED:              codes.Unauthenticated,
	pb.Reason_REASON_BUSY:                 codes.Unavailable,
	pb.Reason_REASON_NOT_OWNER:            codes.Unavailable,
	pb.Reason_REASON_INTERNAL:             codes.Internal,
	pb.Reason_REASON_BELOW_QUORUM:         codes.FailedPrecondition,
}

// ReasonName is a reason as clients and metrics see it.
func ReasonName(reason pb.Reason) string { return strings.TrimPrefix(reason.String(), "REASON_") }

// Status is the one place where errors become gRPC statuses. It logs those that no client should see, and tells
// refused of each reason that it gives.
func Status(err error, logger *slog.Logger, refused func(pb.Reason)) error {
	if _, isStatus := status.FromError(err); isStatus {
		return err
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return status.FromContextError(err).Err()
	}
	refusal := Refusal(err)
	if refusal == nil {
		logger.Error("a call failed unexpectedly", "error", err)
		refusal = ErrInternal
	}
	refused(refusal.Reason)
	message := refusal.Message
	if len(message) > maxMessageBytes {
		message = message[:maxMessageBytes/2] + " … " + message[len(message)-maxMessageBytes/2:]
	}
	plain := status.New(reasonCodes[refusal.Reason], strings.ToValidUTF8(message, ""))
	detailed, err := plain.WithDetails(&errdetails.ErrorInfo{
		Domain: "optstate", Reason: ReasonName(refusal.Reason), Metadata: refusal.Metadata,
	})
	if err != nil {
		return plain.Err()
	}
	return detailed.Err()
}

// Refusal returns an error as clients are told it, or nil for an error that no client should see.
func Refusal(err error) *fault.Error {
	refusal, isFault := errors.AsType[*fault.Error](err)
	damage, isDamage := errors.AsType[*store.DamageError](err)
	elsewhere, isElsewhere := errors.AsType[*placement.ElsewhereError](err)
	_, isPath := errors.AsType[*fs.PathError](err)
	_, isLink := errors.AsType[*os.LinkError](err)
	switch {
	case errors.Is(err, store.ErrUnknown):
		return storageFault(pb.Reason_REASON_OUTCOME_UNKNOWN, "%v; repeat the request with the same id", err)
	case isFault:
		return refusal
	case isElsewhere:
		return fault.New(pb.Reason_REASON_NOT_OWNER, "%v", elsewhere).With("node", elsewhere.Node)
	case errors.Is(err, placement.ErrApart):
		return fault.Interrupted("%v; ask another node", err)
	case isDamage:
		return fault.New(pb.Reason_REASON_DAMAGED, "stored data is damaged: %v; run `optstate verify`", damage)
	case errors.Is(err, store.ErrFull) || errors.Is(err, syscall.ENOSPC):
		return fault.New(pb.Reason_REASON_DISK_FULL, "the server's disk is full, and nothing was changed; "+
			"delete sessions or checkpoints, lower the retention, or free space")
	case isPath || isLink || errors.Is(err, store.ErrUnavailable) || errors.Is(err, store.ErrConflict):
		return storageFault(pb.Reason_REASON_INTERRUPTED,
			"the server's storage failed, and nothing was changed: %v", err)
	default:
		return nil
	}
}

// storageFault keeps a store's own words, which name paths, hosts and accounts, for admins.
func storageFault(reason pb.Reason, format string, cause error) *fault.Error {
	refusal := fault.New(reason, format, cause)
	refusal.Public = fmt.Sprintf(format, "the server's log says how its storage failed")
	return refusal
}
