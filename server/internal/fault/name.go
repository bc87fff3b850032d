package fault

import "regexp"

var namePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,119}$`)

// CheckName refuses a bad name for a session, a checkpoint or a worker.
func CheckName(kind, name string) error {
	if !namePattern.MatchString(name) {
		return Invalid(`the %s name %.130q is not allowed: use 1 to 120 of A-Z, a-z, 0-9, ".", "_" and "-", beginning with a letter or digit`, kind, name)
	}
	return nil
}
