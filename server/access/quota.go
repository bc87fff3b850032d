package access

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// Quota bounds the sessions whose names begin with a prefix. It holds for every token whose own prefix begins with
// that one, so a team cannot pass it with another of its tokens. A zero bound is none.
type Quota struct {
	Prefix      string
	MaxBytes    int64
	MaxSessions int
}

// quotasOf returns a quota for each prefix that has one, in order. Of several bounds, the lowest holds.
func quotasOf(keys map[hash]*Key) (quotas []Quota) {
	for _, key := range keys {
		if key.MaxBytes == 0 && key.MaxSessions == 0 {
			continue
		}
		i, found := slices.BinarySearchFunc(quotas, key.Prefix, func(q Quota, prefix string) int {
			return cmp.Compare(q.Prefix, prefix)
		})
		if !found {
			quotas = slices.Insert(quotas, i, Quota{Prefix: key.Prefix})
		}
		quotas[i].MaxBytes = lowest(quotas[i].MaxBytes, key.MaxBytes)
		quotas[i].MaxSessions = lowest(quotas[i].MaxSessions, key.MaxSessions)
	}
	return quotas
}

func lowest[T int | int64](a, b T) T { return min(cmp.Or(a, b), cmp.Or(b, a)) }

// Quotas returns the quotas that are in force, which the caller must not change. The keyring may be nil.
func (k *Keyring) Quotas() []Quota {
	if k == nil {
		return nil
	}
	return *k.quotas.Load()
}

// SetOption reads one of the grant's options: "max-bytes", "max-sessions" or "worker".
func (g *Grant) SetOption(name, value string) error {
	value = strings.TrimSpace(value)
	switch strings.ReplaceAll(strings.ToLower(name), "_", "-") {
	case "worker":
		if value == "" {
			return errors.New("the worker's name is empty")
		}
		g.Worker = value
	case "max-bytes":
		// The parser drops commas, and would read 1,5GiB as fifteen.
		size, err := humanize.ParseBytes(value)
		if err != nil || size == 0 || size > math.MaxInt64/2 || strings.Contains(value, ",") {
			return fmt.Errorf("max-bytes is %.20q; write a size above 0, such as 512MiB or 1.5TB", value)
		}
		g.MaxBytes = int64(size)
	case "max-sessions":
		count, err := strconv.ParseUint(value, 10, 31)
		if err != nil || count == 0 {
			return fmt.Errorf("max-sessions is %.20q; write a whole number above 0", value)
		}
		g.MaxSessions = int(count)
	default:
		return fmt.Errorf("%.20q follows the hash, where only max-bytes=SIZE, max-sessions=N and worker=NAME may, "+
			"with no spaces in them", name)
	}
	return nil
}

// options is what follows the hash on the grant's line.
func (g Grant) options() (text string) {
	if g.MaxBytes > 0 {
		size := strings.ReplaceAll(humanize.IBytes(uint64(g.MaxBytes)), " ", "")
		if exact, _ := humanize.ParseBytes(size); exact != uint64(g.MaxBytes) {
			size = strconv.FormatInt(g.MaxBytes, 10)
		}
		text = " max-bytes=" + size
	}
	if g.MaxSessions > 0 {
		text += " max-sessions=" + strconv.Itoa(g.MaxSessions)
	}
	if g.Worker != "" {
		text += " worker=" + g.Worker
	}
	return text
}
