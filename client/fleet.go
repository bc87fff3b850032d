package client

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
)

const (
	// A try that lasts this long has the client ask whether its node is still in the fleet, and again as often.
	// A machine that has vanished closes no connection, and gRPC's pings take much longer to tell.
	watchInterval = time.Second
	// refreshInterval is how soon an idle client hears of new nodes.
	refreshInterval = 5 * time.Second
	locateTimeout   = 2 * time.Second
	maxRoutes       = 1 << 14
)

// fleet sends each call to the node that serves its session. A single server is a fleet that lists no nodes.
type fleet struct {
	dial func(address string) (*grpc.ClientConn, error)
	// single is set once the server has said that it is alone.
	single atomic.Pointer[node]
	// looking is set by the one watch that may ask for the nodes and use looked.
	looking atomic.Bool
	looked  time.Time
	// living ends with close, which waits for background.
	living     context.Context
	end        context.CancelFunc
	background sync.WaitGroup
	refreshing sync.Once

	mu sync.Mutex
	// contacts are whom to ask, in order: the fleet's nodes, and the addresses that the user gave.
	contacts, given []string
	open            map[string]*node
	routes          map[string]string
}

type node struct {
	*grpc.ClientConn
	address string
	// listed says that the fleet has named it. An address that the user gave may be an alias.
	listed bool
	// present ends when the node has left the fleet.
	present context.Context
	leave   context.CancelFunc
}

func newFleet(addresses []string, dial func(string) (*grpc.ClientConn, error)) (*fleet, error) {
	f := &fleet{
		dial: dial, given: addresses, contacts: slices.Clone(addresses),
		open: map[string]*node{}, routes: map[string]string{},
	}
	f.living, f.end = context.WithCancel(context.Background())
	for _, address := range addresses {
		if _, err := f.node(address, false); err != nil {
			return nil, errors.Join(err, f.close())
		}
	}
	return f, nil
}

// about is the option that names a stream's session.
type about struct {
	grpc.EmptyCallOption
	session string
}

func (f *fleet) Invoke(ctx context.Context, method string, request, response any, options ...grpc.CallOption) error {
	if only := f.single.Load(); only != nil {
		return f.checkSingle(only.Invoke(ctx, method, request, response, options...))
	}
	var session string
	if named, ok := request.(interface{ GetSession() string }); ok {
		session = named.GetSession()
	}
	n, ctx, finish, err := f.begin(ctx, session)
	if err == nil {
		err = n.Invoke(ctx, method, request, response, options...)
		finish(err)
	}
	return err
}

func (f *fleet) NewStream(
	ctx context.Context, kind *grpc.StreamDesc, method string, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	if only := f.single.Load(); only != nil {
		return only.NewStream(ctx, kind, method,
			append(options, grpc.OnFinish(func(err error) { _ = f.checkSingle(err) }))...)
	}
	var session string
	for _, option := range options {
		if named, ok := option.(about); ok {
			session = named.session
		}
	}
	n, ctx, finish, err := f.begin(ctx, session)
	if err != nil {
		return nil, err
	}
	stream, err := n.NewStream(ctx, kind, method, append(options, grpc.OnFinish(finish))...)
	if err != nil {
		finish(err)
	}
	return stream, err
}

// isBusy reports whether a server is well, and asks for a pause. Asking it for the owner again would use up the
// turn that it gives.
func isBusy(err error) bool {
	return slices.ContainsFunc(status.Convert(err).Details(), func(detail any) bool {
		info, _ := detail.(*errdetails.ErrorInfo)
		return info.GetReason() == "BUSY"
	})
}

// checkSingle passes on an error, which may show that the server has come back as one of a fleet.
func (f *fleet) checkSingle(err error) error {
	if err != nil && wire.OwnerIn(err) != "" {
		f.single.Store(nil)
	}
	return err
}

// begin returns where to make a call, under which context, and what to tell its outcome.
func (f *fleet) begin(ctx context.Context, session string) (*node, context.Context, func(error), error) {
	n, err := f.route(ctx, session)
	if err != nil {
		return nil, nil, nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(n.present, cancel)
	return n, ctx, func(err error) {
		stop()
		cancel()
		f.mu.Lock()
		defer f.mu.Unlock()
		if owner := wire.OwnerIn(err); owner != "" {
			f.routes[session] = owner
		} else if status.Code(err) == codes.Unavailable && !isBusy(err) || n.present.Err() != nil {
			delete(f.routes, session)
			f.demote(n.address)
		}
	}, nil
}

func (f *fleet) route(ctx context.Context, session string) (*node, error) {
	f.mu.Lock()
	owner, contact := f.routes[session], f.contacts[0]
	f.mu.Unlock()
	if session == "" {
		return f.node(contact, false)
	}
	if owner == "" {
		var err error
		owner, err = f.locate(ctx, session)
		if err != nil {
			return nil, err
		} else if only := f.single.Load(); only != nil {
			return only, nil
		}
	}
	return f.node(owner, true)
}

func (f *fleet) node(address string, listed bool) (*node, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.living.Err() != nil {
		return nil, status.Error(codes.Canceled, "the client is closed")
	}
	n := f.open[address]
	if n == nil {
		conn, err := f.dial(address)
		if err != nil {
			return nil, err
		}
		n = &node{ClientConn: conn, address: address}
		n.present, n.leave = context.WithCancel(context.Background())
		f.open[address] = n
	}
	n.listed = n.listed || listed
	return n, nil
}

// demote has a node that failed asked last. It needs mu.
func (f *fleet) demote(address string) {
	if i := slices.Index(f.contacts, address); i >= 0 {
		f.contacts = append(slices.Delete(f.contacts, i, i+1), address)
	}
}

// locate asks one contact after another for the nodes, and for a session's owner if it is given a name.
func (f *fleet) locate(ctx context.Context, session string) (owner string, err error) {
	f.mu.Lock()
	contacts := slices.Clone(f.contacts)
	f.mu.Unlock()
	request := &pb.LocateSessionRequest{Session: session, AcceptOutdated: true}
	var outdated *pb.LocateSessionResponse
	for _, address := range contacts {
		var n *node
		n, err = f.node(address, false)
		if err != nil {
			return "", err
		}
		asking, cancel := ctx, func() {}
		if len(contacts) > 1 {
			asking, cancel = context.WithTimeout(ctx, locateTimeout)
		}
		var answer *pb.LocateSessionResponse
		answer, err = pb.NewOptimizerServiceClient(n).LocateSession(asking, request)
		cancel()
		switch code := status.Code(err); {
		case code == codes.Unimplemented || err == nil && len(answer.GetNodes()) == 0:
			f.single.Store(n)
			return "", nil
		case err == nil && answer.GetOutdated():
			outdated = cmp.Or(outdated, answer)
		case err == nil:
			f.learn(answer, session)
			return answer.GetNode(), nil
		case ctx.Err() != nil || code != codes.Unavailable && code != codes.DeadlineExceeded && code != codes.Canceled:
			return "", err
		case code != codes.Unavailable:
			err = status.Errorf(codes.Unavailable, "%s does not answer", address)
		}
		f.mu.Lock()
		f.demote(address)
		f.mu.Unlock()
	}
	if outdated == nil {
		return "", err
	}
	f.learn(outdated, session)
	return outdated.GetNode(), nil
}

// learn takes in the fleet's nodes, and ends the calls to those that have left it.
func (f *fleet) learn(answer *pb.LocateSessionResponse, session string) {
	nodes, owner := answer.GetNodes(), answer.GetNode()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.living.Err() != nil {
		return
	}
	f.refreshing.Do(func() { f.background.Go(func() { f.watch(f.living, refreshInterval) }) })
	for address, n := range f.open {
		if answer.GetOutdated() && n.listed && !slices.Contains(nodes, address) {
			nodes = append(nodes, address)
		}
	}
	gone := func(address string) bool { return !slices.Contains(nodes, address) }
	for address, n := range f.open {
		n.listed = n.listed || !gone(address)
		if n.listed && gone(address) {
			delete(f.open, address)
			n.leave()
			f.background.Go(func() { n.Close() }) // It waits some seconds for a peer that does not read.
		}
	}
	f.contacts = slices.DeleteFunc(f.contacts, gone)
	for _, i := range rand.Perm(len(nodes)) {
		if !slices.Contains(f.contacts, nodes[i]) {
			f.contacts = append(f.contacts, nodes[i])
		}
	}
	for _, address := range f.given {
		if gone(address) {
			f.contacts = append(f.contacts, address)
		}
	}
	for session, owner := range f.routes {
		if gone(owner) || len(f.routes) > maxRoutes {
			delete(f.routes, session)
		}
	}
	if owner != "" {
		f.routes[session] = owner
	}
}

// watched runs a try, and breaks it off if its node leaves the fleet.
func (f *fleet) watched(ctx context.Context, try func() error) error {
	if f.single.Load() != nil {
		return try()
	}
	watching, cancel := context.WithCancel(ctx)
	defer cancel()
	defer time.AfterFunc(watchInterval, func() { f.watch(watching, watchInterval) }).Stop()
	err := try()
	if status.Code(err) == codes.Canceled && ctx.Err() == nil && f.living.Err() == nil {
		return status.Error(codes.Unavailable, "the session's node has left the fleet")
	}
	return err
}

// watch asks for the nodes again and again.
func (f *fleet) watch(ctx context.Context, interval time.Duration) {
	for f.single.Load() == nil {
		if f.looking.CompareAndSwap(false, true) { // One look serves all the tries that wait.
			if time.Since(f.looked) >= interval/2 {
				_, _ = f.locate(ctx, "") // While no node answers, there is nothing to do but wait.
				f.looked = time.Now()
			}
			f.looking.Store(false)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(interval):
		}
	}
}

// pause sleeps, but wakes as soon as the connection to a single server comes back.
func (f *fleet) pause(ctx context.Context, duration time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, duration)
	defer cancel()
	if only := f.single.Load(); only != nil {
		only.WaitForStateChange(ctx, only.GetState())
	} else {
		<-ctx.Done()
	}
}

func (f *fleet) close() (err error) {
	f.mu.Lock()
	open := f.open
	f.open = nil
	f.end()
	f.mu.Unlock()
	for _, n := range open {
		err = errors.Join(err, n.Close())
	}
	f.background.Wait()
	return err
}
