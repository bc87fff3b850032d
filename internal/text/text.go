// Package text reads small files as editors and shells save them.
package text

import (
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode reads UTF-8, or what a byte order mark announces, as Windows PowerShell's ">" writes one.
func Decode(contents []byte) string {
	// These decoders replace what they cannot read.
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), contents)
	return string(decoded)
}
