package web

import (
	"cmp"
	"encoding/json"
	"math"
	"net/http"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

var httpStatus = map[codes.Code]int{
	codes.InvalidArgument:   http.StatusBadRequest,
	codes.Unauthenticated:   http.StatusUnauthorized,
	codes.PermissionDenied:  http.StatusForbidden,
	codes.NotFound:          http.StatusNotFound,
	codes.ResourceExhausted: http.StatusTooManyRequests,
	codes.Unavailable:       http.StatusServiceUnavailable,
}

// reply sends body as JSON, or else the error as {"error": "..."}.
func reply(w http.ResponseWriter, body any, err error) {
	var encoded []byte
	if message, ok := body.(proto.Message); ok && err == nil {
		encoded, err = protojson.MarshalOptions{EmitDefaultValues: true}.Marshal(message)
	} else if err == nil {
		encoded, err = json.Marshal(body)
	}
	w.Header().Set("Content-Type", "application/json")
	if err != nil {
		failure := status.Convert(err)
		if failure.Code() == codes.Unauthenticated {
			w.Header().Set("WWW-Authenticate", "Bearer")
		}
		w.WriteHeader(cmp.Or(httpStatus[failure.Code()], http.StatusInternalServerError))
		encoded, _ = json.Marshal(map[string]string{"error": failure.Message()}) // Strings always encode.
	}
	_, _ = w.Write(encoded) // Only the visitor could be told that it failed.
}

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

// numbers is a JSON array in which what is not finite is a string that JavaScript's Number reads.
type numbers []float64

func (n numbers) MarshalJSON() ([]byte, error) {
	encoded := append(make([]byte, 0, 2+20*len(n)), '[')
	for i, x := range n {
		if i > 0 {
			encoded = append(encoded, ',')
		}
		switch {
		case math.IsNaN(x):
			encoded = append(encoded, `"NaN"`...)
		case math.IsInf(x, 1):
			encoded = append(encoded, `"Infinity"`...)
		case math.IsInf(x, -1):
			encoded = append(encoded, `"-Infinity"`...)
		default:
			encoded = strconv.AppendFloat(encoded, x, 'g', -1, 64)
		}
	}
	return append(encoded, ']'), nil
}
