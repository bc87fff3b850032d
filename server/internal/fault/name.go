package fault

const maxNameBytes = 120

// CheckName refuses a bad name for a session, a checkpoint or a worker. It runs for every step and for every
// name on every page of a listing, where a regular expression showed.
func CheckName(kind, name string) error {
	allowed := name != "" && len(name) <= maxNameBytes
	for i := 0; allowed && i < len(name); i++ {
		c := name[i]
		allowed = 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' ||
			i > 0 && (c == '.' || c == '_' || c == '-')
	}
	if !allowed {
		return Invalid(`the %s name %.130q is not allowed: use 1 to %d of A-Z, a-z, 0-9, ".", "_" and "-", `+
			`beginning with a letter or digit`, kind, name, maxNameBytes)
	}
	return nil
}
