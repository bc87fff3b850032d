// Package fault is the errors that are meant for clients.
package fault

import (
	"errors"
	"fmt"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

// Error has a stable reason, and a message that names the cause and the remedy.
type Error struct {
	Reason   pb.Reason
	Message  string
	Metadata map[string]string
	// Public, if set, takes the place of Message for those who are not admins.
	Public string
}

func (e *Error) Error() string { return e.Message }

// With adds an entry of metadata.
func (e *Error) With(key string, value any) *Error {
	if e.Metadata == nil {
		e.Metadata = map[string]string{}
	}
	e.Metadata[key] = fmt.Sprint(value)
	return e
}

func New(reason pb.Reason, format string, args ...any) *Error {
	return &Error{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

func Invalid(format string, args ...any) *Error {
	return New(pb.Reason_REASON_INVALID, format, args...)
}

func Limit(format string, args ...any) *Error { return New(pb.Reason_REASON_LIMIT, format, args...) }

// Busy is a limit that will pass, so that clients try again.
func Busy(format string, args ...any) *Error { return New(pb.Reason_REASON_BUSY, format, args...) }

func Interrupted(format string, args ...any) *Error {
	return New(pb.Reason_REASON_INTERRUPTED, format, args...)
}

// NotFinite reports a NaN or an infinity at an index of a tensor.
func NotFinite(tensor string, index int64, format string, args ...any) *Error {
	cause := fmt.Sprintf(format, args...)
	return New(pb.Reason_REASON_NOT_FINITE, "tensor %q: %s", tensor, cause).With("tensor", tensor).With("index", index)
}

// Has reports whether err is an Error with one of the reasons.
func Has(err error, reasons ...pb.Reason) bool {
	if e, ok := errors.AsType[*Error](err); ok && e != nil {
		for _, reason := range reasons {
			if e.Reason == reason {
				return true
			}
		}
	}
	return false
}

// ErrStopping is what calls get once the server has begun to stop.
var ErrStopping = Interrupted("the server is stopping")
