// Package limit keeps one client from taking a server's calls, connections or memory for transfers.
package limit

import (
	"maps"
	"sync"

	"golang.org/x/time/rate"

	"github.com/optstate/optstate/server/internal/fault"
)

// share is what one client may hold of a total.
func share(total int) int { return (total + 1) / 2 }

// Calls bounds the calls in progress, and how fast each client begins them.
type Calls struct {
	most, perSecond int

	mu      sync.Mutex
	open    int
	clients map[string]*caller
	// sweepAt is the number of clients at which the idle ones are forgotten.
	sweepAt int
}

type caller struct {
	open int
	rate *rate.Limiter
}

// NewCalls lets a client begin a second's worth of calls at once.
func NewCalls(most, perSecond int) *Calls {
	return &Calls{most: most, perSecond: perSecond, clients: map[string]*caller{}}
}

// Begin admits a call, and returns how to end it. The client is named as in a sentence.
func (c *Calls) Begin(client string) (end func(), err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	who := c.find(client)
	switch {
	case who.open >= share(c.most):
		return nil, fault.Busy("%s has %d streams and calls open, which is one client's half of --max-streams; "+
			"close some, or raise it", client, who.open)
	case c.open >= c.most:
		return nil, fault.Busy("the server has %d streams and calls open, which is its limit; try again, "+
			"or raise --max-streams", c.open)
	case !who.rate.Allow():
		return nil, fault.Busy("%s makes more than %d calls a second; slow down, "+
			"keep a Step stream open between steps, or raise --max-request-rate", client, c.perSecond)
	}
	who.open++
	c.open++
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		who.open--
		c.open--
	}, nil
}

func (c *Calls) find(client string) *caller {
	if who := c.clients[client]; who != nil {
		return who
	}
	if len(c.clients) >= c.sweepAt {
		maps.DeleteFunc(c.clients, func(_ string, who *caller) bool {
			return who.open == 0 && who.rate.Tokens() >= float64(c.perSecond)
		})
		c.sweepAt = 2*len(c.clients) + 64
	}
	who := &caller{rate: rate.NewLimiter(rate.Limit(c.perSecond), c.perSecond)}
	c.clients[client] = who
	return who
}

// Open returns the number of calls in progress.
func (c *Calls) Open() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.open
}
