package access

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
)

// Users are the accounts of this machine that may use a server that asks for no credentials, beside its own and root.
// Only Linux tells whose a connection is, so elsewhere everyone on the machine may.
type Users struct{ ids []uint32 }

// LookUpUsers takes names or numeric ids.
func LookUpUsers(names []string) (*Users, error) {
	u := &Users{ids: []uint32{0, uint32(os.Geteuid())}}
	for _, name := range names {
		name = strings.TrimSpace(name)
		if name == "" {
			continue
		}
		if account, err := user.Lookup(name); err == nil {
			name = account.Uid
		}
		id, err := strconv.ParseUint(name, 10, 32)
		if err != nil {
			return nil, fmt.Errorf("there is no user %q on this machine; give the number that `id -u NAME` prints",
				name)
		}
		u.ids = append(u.ids, uint32(id))
	}
	return u, nil
}

// Check fails for a connection from another user of this machine, or from one that cannot be established. It passes
// a connection that is neither on loopback nor on a Unix socket, and any connection if u is nil.
func (u *Users) Check(conn net.Conn) error {
	if u == nil {
		return nil
	}
	if socket, isUnix := conn.(*net.UnixConn); isUnix {
		return u.judge(unixPeer(socket))
	}
	return u.checkTCP(conn.LocalAddr(), conn.RemoteAddr().String())
}

// Guard answers the requests that Check would refuse with status 403. It leaves a Unix socket to its file's mode.
func (u *Users) Guard(next http.Handler) http.Handler {
	if u == nil {
		return next
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
		if err := u.checkTCP(local, r.RemoteAddr); err != nil {
			http.Error(w, err.Error(), http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func (u *Users) checkTCP(local net.Addr, remote string) error {
	ours, isTCP := local.(*net.TCPAddr)
	if !isTCP || !ours.IP.IsLoopback() {
		return nil
	}
	theirs, err := netip.ParseAddrPort(remote)
	if err != nil {
		return u.judge(0, err)
	}
	return u.judge(tcpPeer(ours.AddrPort(), theirs))
}

var errUnknowable = errors.New("this system does not tell whose a connection is")

func (u *Users) judge(id uint32, err error) error {
	switch {
	case errors.Is(err, errUnknowable):
		return nil
	case err != nil:
		return fmt.Errorf("this server serves only its own user, and cannot tell whose the connection is (%w); "+
			"its owner can start it with --tokens, or with --insecure to serve everyone", err)
	case !slices.Contains(u.ids, id):
		return fmt.Errorf("this server serves only its own user, and the connection is from the user with id %d; "+
			"its owner can start it with --allow-user %[1]d, or with --tokens", id)
	default:
		return nil
	}
}
