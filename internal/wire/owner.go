package wire

import (
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/status"
)

// OwnerIn returns the node that an error sends its caller to, if it does.
func OwnerIn(err error) string {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetDomain() == "optstate" &&
			info.GetReason() == "NOT_OWNER" {
			return info.GetMetadata()["node"]
		}
	}
	return ""
}
