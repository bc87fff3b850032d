package fault

import (
	"strings"
	"unicode/utf8"
)

const maxTensorNameBytes = 512

// CheckTensorName refuses a name that an export could not hold.
func CheckTensorName(name string) error {
	if name == "" || len(name) > maxTensorNameBytes || !utf8.ValidString(name) {
		return Invalid("the tensor name %.80q is not 1 to %d bytes of UTF-8", name, maxTensorNameBytes)
	}
	if name == "__metadata__" || strings.HasPrefix(name, "optstate/") {
		return Invalid("the tensor name %q is reserved; choose another", name)
	}
	return nil
}
