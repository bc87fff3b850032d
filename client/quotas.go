package client

import (
	"context"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

// Quota is a bound on the sessions with a prefix, and how much of it they use.
type Quota = pb.Quota

// Quotas lists the quotas that bear on the sessions whose names begin with prefix.
func (c *Client) Quotas(ctx context.Context, prefix string) ([]*Quota, error) {
	// No name comes after this page token.
	page, err := read(ctx, c, c.api.ListSessions, &pb.ListSessionsRequest{
		Prefix: prefix, PageToken: "~", WithQuotas: true,
	})
	return page.GetQuotas(), err
}
