package server

import (
	"context"
	"log/slog"
	"runtime/debug"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
)

// interceptors returns the chain, outermost first:
//
//   - metrics and logging, so that they see the code that the client gets;
//   - error mapping, so that all within may return plain errors;
//   - the token and its role, before anything is spent on a stranger;
//   - the limits on calls, which count by token;
//   - the stream guard, which runs the rest on a goroutine of its own;
//   - recovery, which must be on the handler's goroutine;
//   - the token's scope, which is in the messages.
//
// Each runs once for a call. None reads a tensor's values.
func (s *Server) interceptors() []grpc.ServerOption {
	logger := logging.LoggerFunc(func(ctx context.Context, level logging.Level, message string, fields ...any) {
		if level == logging.LevelDebug || level == logging.LevelError || s.logBudget.Allow() {
			s.config.Logger.Log(ctx, slog.Level(level), message, fields...)
		}
	})
	logOptions := []logging.Option{logging.WithLogOnEvents(logging.FinishCall), logging.WithLevels(logLevel)}
	recovered := recovery.WithRecoveryHandler(func(panicked any) error {
		s.config.Logger.Error("a handler panicked", "panic", panicked, "stack", string(debug.Stack()))
		return errInternal
	})
	return []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(
			s.metrics.grpc.UnaryServerInterceptor(),
			logging.UnaryServerInterceptor(logger, logOptions...),
			func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
				response, err := handler(ctx, request)
				return response, s.toStatus(err)
			},
			auth.UnaryServerInterceptor(s.authenticate),
			s.limitUnary,
			recovery.UnaryServerInterceptor(recovered),
			s.authorizeUnary,
		),
		grpc.ChainStreamInterceptor(
			s.metrics.grpc.StreamServerInterceptor(),
			logging.StreamServerInterceptor(logger, logOptions...),
			func(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
				return s.toStatus(handler(service, stream))
			},
			auth.StreamServerInterceptor(s.authenticate),
			s.limitStream,
			s.guardStream,
			recovery.StreamServerInterceptor(recovered),
			authorizeStream,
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
