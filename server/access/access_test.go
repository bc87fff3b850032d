package access_test

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/optstate/optstate/server/access"
)

// The SHA-256 of "abc" and of nothing, from FIPS 180.
const (
	abc   = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
	empty = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
)

func write(t *testing.T, contents string) string {
	path := filepath.Join(t.TempDir(), "tokens")
	require.NoError(t, os.WriteFile(path, []byte(contents), 0o600))
	return path
}

func watch(t *testing.T, path string) *access.Keyring {
	keyring, err := access.Watch(path, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	t.Cleanup(keyring.Close)
	return keyring
}

func TestATokenFileAsPeopleSaveIt(t *testing.T) {
	clean := "# note\nzoë worker team.* " + abc + "\n"
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	require.NoError(t, err)
	for name, contents := range map[string]string{
		"clean": clean, "bom": "\ufeff" + clean, "utf-16": utf16, "no last newline": strings.TrimSpace(clean),
		"crlf": strings.ReplaceAll(clean, "\n", "\r\n"), "cr": strings.ReplaceAll(clean, "\n", "\r"),
		"typed": "\n\t zoë\tWorker\u00a0team.*   " + strings.ToUpper(abc) + " # her laptop\n\n",
	} {
		t.Run(name, func(t *testing.T) {
			path := write(t, contents)
			token, err := access.Create(path, access.Grant{Name: "new", Role: access.Read})
			require.NoError(t, err)
			keyring := watch(t, path)
			assert.Equal(t, access.Grant{Name: "zoë", Role: access.Worker, Prefix: "team."}, keyring.Find("abc").Grant)
			assert.Equal(t, access.Grant{Name: "new", Role: access.Read}, keyring.Find(token).Grant)
			assert.Nil(t, keyring.Find(abc), "the hash is no token")
		})
	}
}

func TestABadLineIsNamed(t *testing.T) {
	const secret = "optstate_abcdefghijklmnopqrstuvwxyz"
	for line, want := range map[string]string{
		secret:                                    "found 1 fields",
		"b read * " + secret:                      "never the token",
		"b " + secret + " * x":                    "not read, contributor, worker or admin",
		"b read team " + empty:                    `must end in "*"`,
		"b read team/* " + empty:                  `can begin with "team/"`,
		"b read a*b* " + empty:                    `can begin with "a*b"`,
		"b read * " + empty + " max-bytes=10 GiB": `"GiB" follows the hash`,
		"b read * " + empty + " max-bytes=1,5GB":  "write a size",
		"b read * " + empty + " max-sessions=0":   "above 0",
		"a read * " + empty:                       `"a" is also on line 1`,
		"b admin * " + abc:                        "same token is on line 1",
	} {
		_, err := access.List(write(t, "a read * "+abc+"\n"+line))
		require.ErrorContains(t, err, "line 2")
		assert.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), secret)
	}
}

func TestEditsKeepTheRestOfTheFile(t *testing.T) {
	const original = "# ask before changing\na read * " + abc + " # for the dashboard\n"
	path := write(t, original)
	link := path + ".link"
	require.NoError(t, os.Symlink(path, link))
	token, err := access.Create(link, access.Grant{Name: "b", Role: access.Admin, Prefix: "x"})
	require.NoError(t, err)
	contents, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Contains(t, string(contents), fmt.Sprintf("%x", sha256.Sum256([]byte(token))))
	assert.NotContains(t, string(contents), token)

	_, err = access.Create(path, access.Grant{Name: "b", Role: access.Read})
	assert.ErrorIs(t, err, fs.ErrExist)
	for _, bad := range []access.Grant{{Name: "c"}, {Name: "c admin * x\nd", Role: access.Read}, {Name: "c", Role: access.Read, Prefix: "a #"}} {
		_, err = access.Create(path, bad)
		assert.Error(t, err)
	}
	assert.ErrorIs(t, access.Revoke(path, "c"), fs.ErrNotExist)
	require.NoError(t, access.Revoke(link, "b"))
	contents, err = os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, original, string(contents))
}

func TestTokensMadeAtOnceAreAllKept(t *testing.T) {
	path := write(t, "")
	keyring := watch(t, path)
	var making sync.WaitGroup
	for i := range 16 {
		making.Go(func() {
			token, err := access.Create(path, access.Grant{Name: fmt.Sprint(i), Role: access.Worker})
			assert.NoError(t, err)
			assert.NotNil(t, keyring.Find(token))
		})
	}
	making.Wait()
	grants, err := access.List(path)
	require.NoError(t, err)
	assert.Len(t, grants, 16)
}

func TestAFileThatGoesBadOpensNothingAndStopsLittle(t *testing.T) {
	kept, lost := "a read * "+abc+"\n", "b read * "+empty+"\n"
	path := write(t, kept+lost)
	keyring := watch(t, path)
	a, b := keyring.Find("abc"), keyring.Find("")
	awaitEnd := func(key *access.Key) {
		require.Eventually(t, func() bool { return key.Valid.Err() != nil }, time.Minute, 10*time.Millisecond)
	}

	require.NoError(t, os.Remove(path)) // As some editors save.
	assert.Nil(t, keyring.Find("wrong"))
	require.NoError(t, os.WriteFile(path, []byte("a slip of the hand\n"+kept), 0o600))
	awaitEnd(b)
	assert.Nil(t, keyring.Find(""))
	assert.NoError(t, a.Valid.Err())

	require.NoError(t, os.Remove(path))
	awaitEnd(a)
	assert.Nil(t, keyring.Find("abc"))
}

func TestTheLowestBoundOfAPrefixHolds(t *testing.T) {
	path := write(t, "a worker team.* "+abc+" max-bytes=1.5kB max-sessions=9\n")
	_, err := access.Create(path, access.Grant{Name: "b", Role: access.Read, Prefix: "team.", MaxBytes: 1<<30 + 1, MaxSessions: 4})
	require.NoError(t, err)
	grants, err := access.List(path)
	require.NoError(t, err)
	assert.EqualValues(t, 1<<30+1, grants[1].MaxBytes)

	keyring, err := access.Watch(path, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	defer keyring.Close()
	assert.Equal(t, []access.Quota{{Prefix: "team.", MaxBytes: 1500, MaxSessions: 4}}, keyring.Quotas())
}
