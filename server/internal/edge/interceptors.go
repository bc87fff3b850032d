package edge

import (
	"context"
	"log/slog"
	"runtime/debug"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/optstate/optstate/server/internal/api"
)

// interceptors returns the chain, outermost first:
//
//   - the reading of a stream's messages, which takes the place of gRPC's own;
//   - metrics and logging, so that they see the code that the client gets;
//   - error mapping, so that all within may return plain errors;
//   - the token and its role, before anything is spent on a stranger;
//   - the hiding of paths, which depends on the role;
//   - the limits on calls, which count by token;
//   - the stream guard, which runs the rest on a goroutine of its own;
//   - recovery, which must be on the handler's goroutine;
//   - the token's scope, which is in the messages;
//   - the token's quotas;
//   - the log of changes, which has only those that were allowed.
//
// Each runs once for a call. None reads a tensor's values.
func (e *Edge) interceptors() []grpc.ServerOption {
	logger := logging.LoggerFunc(func(ctx context.Context, level logging.Level, message string, fields ...any) {
		if level == logging.LevelDebug || level == logging.LevelError || e.logBudget.Allow() {
			e.config.Logger.Log(ctx, slog.Level(level), message, fields...)
		}
	})
	logOptions := []logging.Option{logging.WithLogOnEvents(logging.FinishCall), logging.WithLevels(logLevel)}
	recovered := recovery.WithRecoveryHandler(func(panicked any) error {
		e.config.Logger.Error("a handler panicked", "panic", panicked, "stack", string(debug.Stack()))
		return api.ErrInternal
	})
	return []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(
			e.metrics.grpc.UnaryServerInterceptor(),
			logging.UnaryServerInterceptor(logger, logOptions...),
			func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
				response, err := handler(ctx, request)
				return response, e.toStatus(err)
			},
			auth.UnaryServerInterceptor(e.authenticate),
			e.redactUnary,
			e.limitUnary,
			recovery.UnaryServerInterceptor(recovered),
			authorizeUnary,
			e.quotaUnary,
			e.auditUnary,
		),
		grpc.ChainStreamInterceptor(
			e.receiveStream,
			e.metrics.grpc.StreamServerInterceptor(),
			logging.StreamServerInterceptor(logger, logOptions...),
			func(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
				return e.toStatus(handler(service, stream))
			},
			auth.StreamServerInterceptor(e.authenticate),
			e.redactStream,
			e.limitStream,
			e.guards.Intercept,
			recovery.StreamServerInterceptor(recovered),
			authorizeStream,
			e.quotaStream,
			e.auditStream,
		),
	}
}

func logLevel(code codes.Code) logging.Level {
	switch code {
	case codes.OK, codes.Canceled, codes.NotFound:
		return logging.LevelDebug
	case codes.Internal, codes.DataLoss, codes.Unknown:
		return logging.LevelError
	case codes.ResourceExhausted:
		return logging.LevelWarn
	default:
		return logging.LevelInfo
	}
}
