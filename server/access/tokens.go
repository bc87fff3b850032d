// Package access is who may use a server: the token file, and TLS certificates that follow their files.
//
// A token file has one line for each token, and never the token itself. "#" begins a comment.
//
//	# name   role    sessions   SHA-256 of the token
//	trainer  worker  vision.*   9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
//
// The hash may be followed by max-bytes=SIZE, max-sessions=N and worker=NAME.
package access

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/optstate/optstate/internal/text"
)

// Role is what a token may do. Each includes those before it.
type Role int

const (
	// Read changes nothing.
	Read Role = iota + 1
	// Worker also creates, trains, resumes and checkpoints sessions.
	Worker
	// Admin also deletes sessions and checkpoints, changes settings, and recovers from damage.
	Admin
)

// Contributor may read the current state, and join and contribute as the worker that has its token's name. It
// includes no other role.
const Contributor Role = -1

var roleNames = map[Role]string{Read: "read", Contributor: "contributor", Worker: "worker", Admin: "admin"}

// ParseRole reads a role's name, in any case.
func ParseRole(name string) (Role, error) {
	for role, known := range roleNames {
		if strings.EqualFold(name, known) {
			return role, nil
		}
	}
	return 0, fmt.Errorf("the role %.20q is not read, contributor, worker or admin", name)
}

func (r Role) String() string {
	if name, known := roleNames[r]; known {
		return name
	}
	return fmt.Sprintf("Role(%d)", int(r))
}

// MarshalText returns the role's name.
func (r Role) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// Grant is what one token allows.
type Grant struct {
	// Name stands for the token in logs and errors, and is how to revoke it.
	Name string `json:"name"`
	Role Role   `json:"role"`
	// Prefix begins the names of the sessions that the token covers. If empty, it covers all.
	Prefix string `json:"prefix"`
	// Worker is the worker that a contributor is, if that is not Name. It lets one worker have two tokens.
	Worker string `json:"worker,omitempty"`
	// MaxBytes and MaxSessions, unless they are 0, put a [Quota] on the prefix.
	MaxBytes    int64 `json:"max_bytes,omitempty"`
	MaxSessions int   `json:"max_sessions,omitempty"`
}

// WorkerName returns the one worker that a contributor may be.
func (g Grant) WorkerName() string { return cmp.Or(g.Worker, g.Name) }

// Covers reports whether a session is in the grant's scope.
func (g Grant) Covers(session string) bool { return strings.HasPrefix(session, g.Prefix) }

var (
	// A counted repeat of these classes would take 3 ms and 2 MiB to compile, at every start.
	namePattern   = regexp.MustCompile(`^[\pL\pN][\pL\pM\pN._@-]*$`)
	prefixPattern = regexp.MustCompile(`^([A-Za-z0-9][A-Za-z0-9._-]{0,119})?$`)
	linePattern   = regexp.MustCompile(`[^\r\n]*(\r\n|\r|\n)|[^\r\n]+`)
)

// Validate refuses a grant that a token file cannot hold, or whose prefix no session's name can have.
func (g Grant) Validate() error {
	if !namePattern.MatchString(g.Name) || utf8.RuneCountInString(g.Name) > 64 {
		return fmt.Errorf(`the token name %.20q is not allowed: use 1 to 64 letters, digits, ".", "_", "@" and "-", `+
			`beginning with a letter or digit`, g.Name)
	}
	if !prefixPattern.MatchString(g.Prefix) {
		return fmt.Errorf(`no session's name can begin with %.20q: use A-Z, a-z, 0-9, ".", "_" and "-", `+
			`beginning with a letter or digit`, g.Prefix)
	}
	if g.MaxBytes < 0 || g.MaxSessions < 0 {
		return errors.New("a quota is negative")
	}
	if g.Role == Contributor && !prefixPattern.MatchString(g.WorkerName()) {
		return fmt.Errorf(`a contributor is a worker, and %.20q cannot name one: use A-Z, a-z, 0-9, ".", "_" and "-"`,
			g.WorkerName())
	}
	if g.Role != Contributor && g.Worker != "" {
		return errors.New("only the role contributor is bound to a worker")
	}
	_, err := ParseRole(g.Role.String())
	return err
}

// A token has 130 random bits, so a fast hash without salt is safe.
type hash = [sha256.Size]byte

func hashOf(token string) hash { return sha256.Sum256([]byte(token)) }

type entry struct {
	Grant
	hash hash
	// line counts from 0.
	line int
}

// table is a token file.
type table struct {
	// lines keep their endings, so that an edit leaves the rest of the file as it was.
	lines   []string
	entries []entry
}

// parse returns the good entries even if it fails for others. Its errors quote too little to give away a token
// that was pasted in by mistake.
func parse(path string, contents []byte) (table, error) {
	t := table{lines: linePattern.FindAllString(text.Decode(contents), -1)}
	var errs []error
	names, hashes := map[string]int{}, map[hash]int{}
	for number, line := range t.lines {
		line, _, _ = strings.Cut(line, "#")
		fields := strings.Fields(line)
		if len(fields) == 0 {
			continue
		}
		e, err := parseEntry(fields)
		if err == nil && names[e.Name] > 0 {
			err = fmt.Errorf("the name %q is also on line %d; give each token its own", e.Name, names[e.Name])
		} else if err == nil && hashes[e.hash] > 0 {
			err = fmt.Errorf("the same token is on line %d; keep one of the two", hashes[e.hash])
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("%s, line %d: %w", path, number+1, err))
			continue
		}
		e.line, names[e.Name], hashes[e.hash] = number, number+1, number+1
		t.entries = append(t.entries, e)
	}
	return t, errors.Join(errs[:min(len(errs), 3)]...)
}

func parseEntry(fields []string) (e entry, err error) {
	if len(fields) < 4 {
		return e, fmt.Errorf("expected NAME ROLE SESSIONS HASH with spaces between, but found %d fields; "+
			"`optstate token create` writes such a line", len(fields))
	}
	e.Role, err = ParseRole(fields[1])
	if err != nil {
		return e, err
	}
	prefix, isPattern := strings.CutSuffix(fields[2], "*")
	if !isPattern {
		return e, fmt.Errorf(`the sessions %.20q must end in "*": a token covers every name with a prefix`, fields[2])
	}
	decoded, err := hex.DecodeString(fields[3])
	if err != nil || len(decoded) != len(e.hash) {
		return e, errors.New("the last field is not 64 hexadecimal digits; the file holds a token's SHA-256, " +
			"never the token")
	}
	for _, option := range fields[4:] {
		name, value, _ := strings.Cut(option, "=")
		if err := e.SetOption(name, value); err != nil {
			return e, err
		}
	}
	e.Name, e.Prefix, e.hash = fields[0], prefix, hash(decoded)
	return e, e.Validate()
}
