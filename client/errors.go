package client

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

// ErrOutcomeUnknown matches the failure of a change that the server may have made all the same. An error
// that does not match it changed nothing. It comes together with one of the causes below, or with the
// context's error.
var ErrOutcomeUnknown = errors.New("the outcome is unknown")

// The causes of an [Error], for [errors.Is].
var (
	ErrUnavailable        = errors.New("the server is unavailable")
	ErrInvalid            = errors.New("invalid request")
	ErrNotFinite          = errors.New("a value is not finite")
	ErrLimit              = errors.New("past a limit of the server")
	ErrNotFound           = errors.New("no such session")
	ErrExists             = errors.New("the session exists")
	ErrResumeMismatch     = errors.New("the session was created differently")
	ErrStale              = errors.New("the session has moved on")
	ErrTimelineChanged    = errors.New("the session was rewound or replaced")
	ErrDisplaced          = errors.New("another writer took over")
	ErrRoundDiscarded     = errors.New("the round was discarded")
	ErrBelowQuorum        = errors.New("the round stayed below its quorum")
	ErrCheckpointNotFound = errors.New("no such checkpoint")
	ErrCheckpointExists   = errors.New("the checkpoint exists")
	ErrStepNotKept        = errors.New("the step is not kept")
	ErrDamaged            = errors.New("stored data is damaged")
	ErrDiskFull           = errors.New("the server's disk is full")
	ErrUnauthenticated    = errors.New("the token is missing, wrong or revoked")
	ErrForbidden          = errors.New("the token does not allow it")
)

// reasons gives each of the server's reasons its cause. A final one also proves that no earlier try of the
// same request was applied: the server would have found its receipt, or refused it in the same way.
var reasons = map[pb.Reason]struct {
	cause error
	final bool
}{
	pb.Reason_REASON_INVALID:              {ErrInvalid, true},
	pb.Reason_REASON_NOT_FINITE:           {ErrNotFinite, true},
	pb.Reason_REASON_LIMIT:                {ErrLimit, false},
	pb.Reason_REASON_SESSION_NOT_FOUND:    {ErrNotFound, false},
	pb.Reason_REASON_SESSION_EXISTS:       {ErrExists, true},
	pb.Reason_REASON_RESUME_MISMATCH:      {ErrResumeMismatch, true},
	pb.Reason_REASON_STALE_STEP:           {ErrStale, true},
	pb.Reason_REASON_TIMELINE_CHANGED:     {ErrTimelineChanged, true},
	pb.Reason_REASON_REQUEST_REUSED:       {ErrStale, true},
	pb.Reason_REASON_DISPLACED:            {ErrDisplaced, false},
	pb.Reason_REASON_ROUND_DISCARDED:      {ErrRoundDiscarded, true},
	pb.Reason_REASON_BELOW_QUORUM:         {ErrBelowQuorum, true},
	pb.Reason_REASON_CHECKPOINT_NOT_FOUND: {ErrCheckpointNotFound, true},
	pb.Reason_REASON_CHECKPOINT_EXISTS:    {ErrCheckpointExists, true},
	pb.Reason_REASON_STEP_NOT_KEPT:        {ErrStepNotKept, true},
	pb.Reason_REASON_DAMAGED:              {ErrDamaged, false},
	pb.Reason_REASON_DISK_FULL:            {ErrDiskFull, false},
	pb.Reason_REASON_UNAUTHENTICATED:      {ErrUnauthenticated, false},
	pb.Reason_REASON_REVOKED:              {ErrUnauthenticated, false},
	pb.Reason_REASON_FORBIDDEN:            {ErrForbidden, false},
	pb.Reason_REASON_BUSY:                 {ErrUnavailable, false},
	pb.Reason_REASON_NOT_OWNER:            {ErrUnavailable, false},
	pb.Reason_REASON_INTERRUPTED:          {ErrUnavailable, false},
	pb.Reason_REASON_OUTCOME_UNKNOWN:      {ErrUnavailable, false},
}

// Error is the failure of a call.
type Error struct {
	// Message names the cause and, where there is one, the remedy.
	Message string
	// OutcomeUnknown makes the error match [ErrOutcomeUnknown].
	OutcomeUnknown bool
	// Tensor and Index locate the value behind [ErrNotFinite].
	Tensor string
	Index  uint64
	// Step and Timeline are the session's position, if the server gave it with [ErrStale] or [ErrTimelineChanged].
	Step     uint64
	Timeline string
	// Nearest is the closest kept step, with [ErrStepNotKept].
	Nearest uint64

	code   codes.Code
	reason pb.Reason
	cause  error
}

func (e *Error) Error() string {
	if e.OutcomeUnknown {
		return e.Message + " (the request may have been applied)"
	}
	return e.Message
}

// Is reports whether target is [ErrOutcomeUnknown] and the outcome is unknown.
func (e *Error) Is(target error) bool { return target == ErrOutcomeUnknown && e.OutcomeUnknown }

// Unwrap returns the cause: one of this package's, the context's, or that of the caller's reader or writer.
func (e *Error) Unwrap() error { return e.cause }

// GRPCStatus makes [status.Code] work on the error.
func (e *Error) GRPCStatus() *status.Status { return status.New(e.code, e.Error()) }

func invalid(format string, args ...any) *Error {
	return &Error{Message: fmt.Sprintf(format, args...), code: codes.InvalidArgument, cause: ErrInvalid}
}

// checkExtra refuses harness state that could overflow a message, which would leave the outcome unknown.
func checkExtra(extra []byte) error {
	const limit = 1 << 20
	if len(extra) <= limit {
		return nil
	}
	message := fmt.Sprintf("the harness state has %d bytes, but at most %d fit; keep large arrays as buffers",
		len(extra), limit)
	return &Error{Message: message, code: codes.ResourceExhausted, cause: ErrLimit}
}

func badReply(format string, args ...any) error {
	return fmt.Errorf("the server's answer breaks the protocol: "+format, args...)
}

// describe turns the failure of one try into an Error.
func (c *Client) describe(ctx context.Context, err error) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return new(*known)
	}
	answer, fromGRPC := status.FromError(err)
	e := &Error{Message: answer.Message(), code: answer.Code(), cause: err}
	for _, detail := range answer.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetDomain() == "optstate" {
			e.adopt(info)
		}
	}
	switch {
	case !fromGRPC || reasons[e.reason].cause != nil && e.code != codes.Unavailable:
	case ctx.Err() != nil:
		e = interrupted(ctx.Err(), e.reason)
	case e.code == codes.DeadlineExceeded: // The server can see the deadline pass before the context does.
		e = interrupted(context.DeadlineExceeded, e.reason)
	case e.code == codes.Unavailable:
		e.Message = fmt.Sprintf("the optstate server at %s is unavailable: %s%s",
			c.address, e.Message, c.hint(e.Message))
		e.cause = ErrUnavailable
	}
	return e
}

func interrupted(cause error, reason pb.Reason) *Error {
	return &Error{Message: cause.Error(), code: status.FromContextError(cause).Code(), reason: reason, cause: cause}
}

func (e *Error) adopt(info *errdetails.ErrorInfo) {
	number := func(key string) uint64 {
		value, _ := strconv.ParseUint(info.GetMetadata()[key], 10, 64)
		return value
	}
	e.reason = pb.Reason(pb.Reason_value["REASON_"+info.GetReason()])
	e.Tensor, e.Timeline = info.GetMetadata()["tensor"], info.GetMetadata()["timeline"]
	e.Index, e.Step, e.Nearest = number("index"), number("step"), number("nearest")
	if known, ok := reasons[e.reason]; ok {
		e.cause = known.cause
	}
}

// refused reports whether the server said that this try changed nothing.
func (e *Error) refused() bool {
	_, known := reasons[e.reason]
	return known && e.reason != pb.Reason_REASON_OUTCOME_UNKNOWN && e.reason != pb.Reason_REASON_REVOKED
}
