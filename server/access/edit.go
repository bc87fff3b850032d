package access

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/gofrs/flock"
)

const (
	// tokenPrefix lets people and secret scanners recognize a token.
	tokenPrefix = "optstate_"
	fileHeader  = "# optstate tokens: name, role, sessions, SHA-256 of the token\n"
)

// List returns the grants in a token file.
func List(path string) ([]Grant, error) {
	t, err := read(path)
	if err != nil {
		return nil, err
	}
	grants := make([]Grant, len(t.entries))
	for i, e := range t.entries {
		grants[i] = e.Grant
	}
	return grants, nil
}

// Create adds a grant to a token file, which it makes if need be, and returns the new token. If the name is
// taken, the error matches [fs.ErrExist].
func Create(path string, grant Grant) (string, error) {
	if err := grant.Validate(); err != nil {
		return "", err
	}
	token := tokenPrefix + strings.ToLower(rand.Text())
	if err := edit(path, os.O_CREATE, func(t table) (string, error) {
		if t.find(grant.Name) >= 0 {
			return "", nameError{fmt.Sprintf("%s already has a token named %q; revoke it, or choose another name", path,
				grant.Name), fs.ErrExist}
		}
		contents := strings.Join(t.lines, "")
		if contents == "" {
			contents = fileHeader
		} else if !strings.HasSuffix(contents, "\n") {
			contents += "\n"
		}
		return contents + fmt.Sprintf("%-16s %-6s %-16s %x%s\n", grant.Name, grant.Role, grant.Prefix+"*",
			hashOf(token), grant.options()), nil
	}); err != nil {
		return "", err
	}
	return token, nil
}

// Revoke removes a token from a file. If it has none of that name, the error matches [fs.ErrNotExist].
func Revoke(path, name string) error {
	return edit(path, 0, func(t table) (string, error) {
		i := t.find(name)
		if i < 0 {
			return "", nameError{fmt.Sprintf("%s has no token named %.20q; `optstate token list` shows those it has",
				path, name), fs.ErrNotExist}
		}
		return strings.Join(slices.Delete(t.lines, t.entries[i].line, t.entries[i].line+1), ""), nil
	})
}

func (t table) find(name string) int {
	return slices.IndexFunc(t.entries, func(e entry) bool { return e.Name == name })
}

type nameError struct {
	message string
	kind    error
}

func (e nameError) Error() string { return e.message }
func (e nameError) Unwrap() error { return e.kind }

func read(path string) (table, error) {
	contents, err := os.ReadFile(path)
	if err != nil {
		return table{}, fmt.Errorf("reading the token file: %w", err)
	}
	return parse(path, contents)
}

// edit writes in place. A rename would change the owner when root edits a service's file, and would go unseen
// by a container that has the file mounted.
func edit(path string, flag int, change func(table) (string, error)) (err error) {
	file, err := os.OpenFile(path, os.O_WRONLY|flag, 0o600)
	if err != nil {
		return fmt.Errorf("opening the token file: %w", err)
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	lock := flock.New(path)
	if err := lock.Lock(); err != nil {
		return err
	}
	defer lock.Close()
	t, err := read(path)
	if err != nil {
		return err
	}
	contents, err := change(t)
	if err != nil {
		return err
	}
	if _, err := file.WriteString(contents); err != nil {
		return err
	}
	return errors.Join(file.Truncate(int64(len(contents))), file.Sync())
}
